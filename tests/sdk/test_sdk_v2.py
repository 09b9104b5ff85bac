"""The real SDK v2 drives the real image, in local mode."""

import json

import pytest

from support.containers import IMAGE
from support.images import EXAMPLE

pytestmark = pytest.mark.docker

DISTRIBUTIONS = {
    "none": None,
    "torch_distributed": {"torch_distributed": {"enabled": True}},
    "pytorchddp": {"pytorchddp": {"enabled": True}},
    "smdistributed": {"smdistributed": {"dataparallel": {"enabled": True}}},
    "mpi": {"mpi": {"enabled": True, "processes_per_host": 2}},
}
# The generic Estimator ignores `distribution=`, so its users send what the others would.
FLAGS = {
    "none": {},
    "torch_distributed": {"sagemaker_torch_distributed_enabled": True},
    "pytorchddp": {"sagemaker_pytorch_ddp_enabled": True},
    "smdistributed": {"sagemaker_distributed_dataparallel_enabled": True},
    "mpi": {"sagemaker_mpi_enabled": True, "sagemaker_mpi_num_of_processes_per_host": 2},
}
WITH_SMDDP = "import smdistributed.dataparallel.torch.torch_smddp\nimport train\n\ntrain.main()\n"
FAILS_ON_RANK_1 = """\
import os, sys, threading

def load():
    raise KeyError("no column named label")

if os.environ["RANK"] == "1":
    load()
threading.Event().wait()
"""


def test_the_example_trains_on_two_hosts(local_mode):
    result = local_mode.script("sdk2", EXAMPLE / "fit.py", IMAGE)
    result.assert_trained_together(hosts=2, ranks=2)
    assert result.launcher == "torchrun"


@pytest.mark.full
@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("estimator", ["PyTorch", "HuggingFace", "Estimator"])
def test_every_estimator_and_distribution_trains(local_mode, estimator, distribution, hosts):
    job = {"estimator": estimator, "instance_count": hosts, "hyperparameters": {}}
    if estimator == "Estimator":
        job["hyperparameters"] |= FLAGS[distribution]
    else:
        job["distribution"] = DISTRIBUTIONS[distribution]
    if distribution == "smdistributed":
        (local_mode.source / "with_smddp.py").write_text(WITH_SMDDP)
        job["entry_point"] = "with_smddp.py"
        job["hyperparameters"]["backend"] = "smddp"

    result = local_mode.v2(**job)

    result.assert_trained_together(hosts=hosts, ranks=hosts * (2 if distribution == "mpi" else 1))
    expected = {"mpi": "mpirun", "none": "python" if hosts == 1 else "torchrun"}
    assert result.launcher == expected.get(distribution, "torchrun")


def test_a_failing_script_leaves_its_reason_in_the_output_archive(local_mode):
    (local_mode.source / "fails.py").write_text(FAILS_ON_RANK_1)

    result = local_mode.v2(
        estimator="HuggingFace",
        entry_point="fails.py",
        instance_count=2,
        distribution=DISTRIBUTIONS["torch_distributed"],
    )

    assert result.exit_code != 0
    reason = result.output["failure"].decode()
    for part in ("KeyError", "no column named label", "rank 1", "algo-2-", "fails.py", "load"):
        assert part in reason, result.log


@pytest.mark.full
def test_an_estimator_without_an_entry_point_takes_its_code_from_a_channel(local_mode):
    """This is the one that sends its values as Python prints them."""
    (local_mode.source / "echo.py").write_text(
        "import json, sys\njson.dump(sys.argv[1:], open('/opt/ml/model/argv.json', 'w'))\n"
    )
    result = local_mode.v2(
        estimator="Estimator",
        entry_point=None,
        source_dir=None,
        inputs={"src": f"file://{local_mode.source}"},
        environment={"SAGEMAKER_PROGRAM": "echo.py", "SAGEMAKER_SUBMIT_DIRECTORY": "/opt/ml/input/data/src"},
        hyperparameters={"name": "it's two words", "shuffle": True},
    )
    assert result.exit_code == 0, result.log
    assert json.loads(result.model["argv.json"]) == ["--name", "it's two words", "--shuffle", "True"]
