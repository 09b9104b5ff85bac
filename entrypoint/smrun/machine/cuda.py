"""CUDA's own rules: which GPUs it shows, which drivers it needs, and which kernels a card can run."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from smrun.machine.model import Gpu

COMPAT_FOLDER = Path("/usr/local/cuda/compat")
# Every release of a major version runs on that version's first driver.
OLDEST_DRIVER = {"11": "450.80.02", "12": "525.60.13", "13": "580.65.06"}


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version))


def oldest_driver(cuda: str) -> str | None:
    return OLDEST_DRIVER.get(cuda.partition(".")[0])


def _named(entry: str, gpus: Sequence[Gpu]) -> Gpu | None:
    if entry.startswith(("GPU-", "MIG-")):
        # The old form of a MIG name is MIG-GPU-<uuid>/<instance>/<compute instance>.
        prefix = entry.removeprefix("MIG-").partition("/")[0] if entry.startswith("MIG-GPU-") else entry
        found = [gpu for gpu in gpus if any(uuid.startswith(prefix) for uuid in (gpu.uuid, *gpu.mig))]
        return found[0] if len(found) == 1 else None
    digits = re.match(r"\+?\d{1,9}", entry)
    return gpus[int(digits[0])] if digits and int(digits[0]) < len(gpus) else None


def visible(gpus: Sequence[Gpu], setting: str | None) -> tuple[Gpu, ...]:
    """Applies CUDA_VISIBLE_DEVICES: the list ends at its first invalid entry, and a repeat voids it."""
    chosen = list(gpus) if setting is None else []
    for entry in (setting or "").split(","):
        gpu = _named(entry.strip(), gpus)
        if gpu is None:
            break
        if gpu in chosen and not gpu.mig:
            return ()
        chosen.append(gpu)
    # A process that can see a MIG instance is sure of that one device only.
    return tuple([gpu for gpu in chosen if gpu.mig][:1] or chosen)


def has_kernels(capability: tuple[int, int], architectures: Iterable[str]) -> bool:
    """Machine code (sm_86) runs on later cards of its major version; PTX (compute_86) on all later ones."""
    for architecture in architectures:
        if match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture):
            kind, built, suffix = match[1], (int(match[2]), int(match[3])), match[4]
            portable = kind == "compute" and not suffix
            if built == capability or (
                suffix != "a" and built < capability and (portable or built[0] == capability[0])
            ):
                return True
    return False
