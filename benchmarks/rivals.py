"""Hands a job that was set up for smrun to the stock toolkit, or to bare torchrun, on the same stack."""

import functools
import subprocess
import sys
from pathlib import Path

from support.containers import IMAGE, Container
from support.hosts import Job
from support.jobs import ROOT

BIN = Path(sys.executable).parent
_TRAIN = "from sagemaker_training.cli.train import main; main()"
_MODULE = "sagemaker_pytorch_container.training:main"


@functools.cache
def _folder() -> Path:
    """The toolkit's PyTorch layer, kept apart from the stack, and the ssh keys that AWS's images bake in."""
    folder = ROOT / "build" / "toolkit"
    if not (folder / "ssh" / "config").exists():
        install = ["pip", "install", "--quiet", "--no-deps", "--compile-bytecode", "--python", sys.executable]
        subprocess.run(
            [BIN / "uv", *install, "--target", folder / "packages", "sagemaker-pytorch-training==3.0.0"],
            check=True,
        )
        (folder / "ssh").mkdir(mode=0o700, exist_ok=True)
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "ssh" / "id_ed25519"], check=True
        )
        (folder / "ssh" / "authorized_keys").write_text((folder / "ssh" / "id_ed25519.pub").read_text())
        (folder / "ssh" / "config").write_text("StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n")
    return folder


def toolkit(job: Job) -> Job:
    folder = _folder()
    for host in job.hosts:
        if isinstance(host, Container):
            host.argv[-2:] = [
                *(
                    f"--hostname={host.name}",
                    f"--volume={folder}/packages:/toolkit:ro",
                    f"--volume={folder}/ssh:/root/.ssh:ro",
                ),
                f"--volume={folder}/ssh/id_ed25519:/etc/ssh/ssh_host_ed25519_key:ro",
                *("--env=PYTHONPATH=/toolkit", f"--env=SAGEMAKER_TRAINING_MODULE={_MODULE}"),
                "--env=PYTHONUNBUFFERED=1",
                *("--env=AWS_EC2_METADATA_DISABLED=true", "--entrypoint=python", IMAGE, "-c", _TRAIN),
            ]
        else:
            host.argv = [sys.executable, "-c", _TRAIN]
            host.env |= {
                "PYTHONPATH": str(folder / "packages"),
                "SAGEMAKER_TRAINING_MODULE": _MODULE,
                "AWS_EC2_METADATA_DISABLED": "true",
                "PATH": f"{BIN}:{host.env['PATH']}",
            }
    return job


def bare_torchrun(job: Job, ranks: int = 1) -> Job:
    for place, host in enumerate(job.hosts):
        words = [
            f"--nnodes={len(job.hosts)}",
            f"--nproc_per_node={ranks}",
            f"--node_rank={place}",
            f"--master_addr={job.hosts[0].name}",
        ]
        if isinstance(host, Container):
            host.argv[-2:] = [
                "--env=GLOO_SOCKET_IFNAME=eth0",
                "--entrypoint=torchrun",
                IMAGE,
                *words,
                "/opt/ml/code/train.py",
            ]
        else:
            host.argv = [BIN / "torchrun", *words, host.base / "code" / "train.py"]
    return job


def smrun(job: Job) -> Job:
    return job
