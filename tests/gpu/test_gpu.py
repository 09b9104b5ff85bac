"""What only a GPU can show. Run them with `pytest -m gpu`."""

import json
import os
import subprocess
import sys

import pytest

from smrun.machine.probe import read_machine
from support.e2e import assert_trained_together, script
from support.hosts import LAUNCHERS, run_job

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpus():
    return len(read_machine(os.environ).visible_gpus)


def on_gpus(folder, code, launcher="torchrun", **settings):
    return run_job(folder, code, hosts=1, hyperparameters={"smrun_launcher": launcher, **settings})


def test_selftest_passes_on_nccl():
    done = subprocess.run(
        [sys.executable, "-m", "smrun", "selftest", "--json"], capture_output=True, text=True
    )
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert done.returncode == 0, checks
    assert checks["gpu-compute"]["status"] == "pass"
    assert "nccl" in checks["collectives"]["seen"].lower()


@pytest.mark.parametrize("launcher", LAUNCHERS[1:])
def test_each_ranks_default_device_is_its_own_and_nccl_adds_them_up(tmp_path, launcher, gpus):
    code = f"""
        import os, torch, torch.distributed as dist
        assert not torch.cuda.is_initialized()
        value = torch.ones(1, device="cuda")
        assert value.device.index == int(os.environ["LOCAL_RANK"])
        dist.init_process_group("nccl")
        dist.all_reduce(value)
        assert value.item() == {gpus}
        dist.destroy_process_group()
    """
    on_gpus(tmp_path, code, launcher).assert_succeeded()


def test_more_ranks_than_gpus_or_a_mask_of_the_scripts_own_leave_cuda_working(tmp_path, gpus):
    code = """
        import os
        if os.environ["LOCAL_RANK"] == "1":
            os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        import torch
        assert torch.ones(1, device="cuda").item() == 1
    """
    on_gpus(tmp_path, code, smrun_nproc_per_node=gpus + 2).assert_succeeded()


def test_the_trainer_trains_on_all_gpus(tmp_path, gpus):
    assert_trained_together(on_gpus(tmp_path, script("trainer")), gpus)


def test_a_4_bit_layer_takes_a_step(tmp_path):
    code = """
        import bitsandbytes, torch
        frozen = bitsandbytes.nn.Linear4bit(64, 64, compute_dtype=torch.float16, quant_type="nf4").cuda()
        adapter = torch.nn.Linear(64, 64).cuda()
        optimizer, rows, losses = torch.optim.Adam(adapter.parameters(), 0.01), torch.randn(32, 64).cuda(), []
        for _ in range(30):
            optimizer.zero_grad()
            (loss := frozen(adapter(rows)).float().square().mean()).backward()
            optimizer.step()
            losses.append(loss.item())
        assert frozen.weight.dtype == torch.uint8 and losses[-1] < losses[0] / 2
    """
    on_gpus(tmp_path, code, "python").assert_succeeded()


def test_running_out_of_gpu_memory_is_named(tmp_path):
    job = on_gpus(tmp_path, "import torch\ntorch.empty(1 << 40, device='cuda')", "python")
    job.assert_failed(1, "out of memory", "train.py, line 2")


def test_a_rank_that_spins_in_nccl_counts_as_waiting(tmp_path, gpus):
    if gpus < 2:
        pytest.skip("this needs two GPUs")
    code = """
        import time, torch, torch.distributed as dist
        dist.init_process_group("nccl")
        value = torch.ones(1, device="cuda")
        for step in range(2):
            if step and dist.get_rank() == 1:
                time.sleep(3600)
            dist.all_reduce(value)
            value.item()
    """
    on_gpus(tmp_path, code, smrun_hang_timeout=10).assert_failed(1, "Hang: rank 1", "train.py, line 7")
