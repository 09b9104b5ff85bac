"""What supervision costs while the job trains: steps a second, and process 1's memory and CPU."""

import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import rivals
from benchmarks.measure import Row, interleaved, ratio, spread
from support.hosts import Job, local_job

RUNS = 5
_QUIET_S = 20
TRAINS = """
    import time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    layers = [torch.nn.Linear(256, 256) for _ in range(4)]
    weights, rows = [weight for layer in layers for weight in layer.parameters()], torch.randn(1024, 256)
    for step in range(220):
        if step == 20:
            began = time.monotonic()
        gradients = torch.autograd.grad(torch.nn.Sequential(*layers)(rows).square().mean(), weights)
        dist.all_reduce(torch.cat([gradient.flatten() for gradient in gradients]))
    print(f"{200 / (time.monotonic() - began)} steps a second")
"""
PRINTS = """
    import time
    for step in range(2000):
        print(f"step {step} loss 0.123 learning_rate 0.0002 " * 3)
        time.sleep(0.005)
    print("quiet now")
    time.sleep(3600)
"""


def _speed(job: Job) -> float:
    with job:
        return float(job.start().wait().await_log(r"([\d.]+) steps a second")[0])


def _training(folder: Path, **options: object) -> Job:
    return local_job(folder, TRAINS, hosts=1, hyperparameters={"smrun_nproc_per_node": 2, **options})


def _process_1(folder: Path) -> tuple[float, float]:
    """On two hosts, so that the control plane runs too. The leader is the one that is measured."""
    settings = {"smrun_launcher": "mpirun", "smrun_nproc_per_node": 8}
    with local_job(folder, PRINTS, hyperparameters=settings) as job:
        job.start().await_log("quiet now", 16)
        process = psutil.Process(job.hosts[0].process.pid)
        before = sum(process.cpu_times()[:2])
        time.sleep(_QUIET_S)
        peak = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
        return int(peak) * 1024 / 1e6, (sum(process.cpu_times()[:2]) - before) / _QUIET_S * 100


def rows(runs: int) -> Iterator[Row]:
    speeds = interleaved(
        runs,
        {
            "smrun": lambda folder: _speed(_training(folder, smrun_checks="off")),
            "bare": lambda folder: _speed(rivals.bare_torchrun(_training(folder), 2)),
        },
    )
    ours, bare = speeds.values()
    yield "Steps a second", spread(ours, "/s"), f"bare torchrun {spread(bare, '/s')}", ratio(ours, bare)
    memory, cpu = zip(*interleaved(min(runs, 2), {"smrun": _process_1})["smrun"], strict=True)
    yield "Process 1's peak memory, 8 ranks printing", spread(memory, "MB")
    yield "Process 1's CPU, 8 quiet ranks", spread(cpu, "% of a core", 2)
