"""Fake hardware: a real libnvidia-ml.so.1 built from nvml.c, and a root folder with sysfs, /dev and /proc."""

import atexit
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from smrun.machine.instances import lookup
from smrun.machine.model import Machine

GPU_LOST, NO_PERMISSION = 15, 4
_READ = """
import msgspec, os, pathlib, sys
from smrun.machine.probe import read_machine
machine = read_machine(os.environ, root=pathlib.Path(sys.argv[1]), nvml_timeout=float(sys.argv[2]))
sys.stdout.buffer.write(msgspec.json.encode(machine, enc_hook=str))
"""


@functools.cache
def library_folder():
    folder = Path(tempfile.mkdtemp(prefix="fake-nvml-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    folder.chmod(0o755)
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


def card(name="NVIDIA A10G", capability=(8, 6), mib=23028, *, used=0, ecc=0, error=0, mig=0):
    """`ecc=-1` is a card without ECC. `error` is the NVML code with which it refuses to be read."""
    return ",".join(map(str, (name, *capability, mib, used, ecc, error, mig)))


def cards_of(instance_type):
    kind = lookup(instance_type)
    # Real cards report a few percent less than they advertise.
    return [card(f"NVIDIA {kind.gpu}", kind.capability, int(kind.memory * 0.93) >> 20)] * kind.gpus


def variables(cards, driver="580.95.05"):
    """What makes a process see these cards. CUDA itself still finds none."""
    return {"LD_LIBRARY_PATH": str(library_folder()), "FAKE_NVML": ";".join([driver, *cards])}


def write_root(root, *, efa=0, files=None):
    """A host with 64 GiB of RAM and `efa` devices. `files` maps further paths to their text."""
    contents = {"proc/meminfo": "MemTotal:  67108864 kB\nMemAvailable:  60000000 kB\n"}
    for number in range(efa):
        verbs = f"sys/class/infiniband_verbs/uverbs{number}"
        contents |= {f"dev/infiniband/uverbs{number}": "", f"{verbs}/ibdev": f"rdmap{number}s0\n"}
        (root / verbs / "device").mkdir(parents=True)
        (root / verbs / "device/driver").symlink_to("../../../../bus/pci/drivers/efa")
    for name, text in {**contents, **(files or {})}.items():
        path = root / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (root / "dev/shm").mkdir(parents=True, exist_ok=True)
    return root


def read_machine(root, env, *, timeout=60):
    """In a process of its own, since a library cannot be unloaded."""
    command = [sys.executable, "-c", _READ, root, str(timeout)]
    inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    data = subprocess.run(command, env={**inherited, **env}, stdout=subprocess.PIPE, check=True).stdout
    return msgspec.json.decode(data, type=Machine, dec_hook=lambda kind, value: kind(value))
