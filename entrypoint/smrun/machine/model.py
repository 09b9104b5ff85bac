"""The facts about a host that plans and checks are decided from."""

from pathlib import Path

from msgspec import Struct


class Gpu(Struct, frozen=True, kw_only=True):
    # NVML's index, which CUDA_VISIBLE_DEVICES does not change.
    index: int
    name: str
    uuid: str = ""
    capability: tuple[int, int] = (0, 0)
    memory: int = 0
    memory_used: int = 0
    uncorrected_ecc: int = 0


class Machine(Struct, frozen=True, kw_only=True):
    cpus: int
    # All the GPUs that NVML reports; and those that CUDA_VISIBLE_DEVICES leaves, in CUDA's order.
    gpus: tuple[Gpu, ...] = ()
    visible_gpus: tuple[Gpu, ...] = ()
    driver: str = ""
    # Why NVML gave no answer.
    nvml_error: str = ""
    efa_devices: tuple[str, ...] = ()


class Package(Struct, frozen=True):
    version: str
    # Its Requires-Dist lines, and the top-level modules that it provides.
    requires: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()


class Stack(Struct, frozen=True, kw_only=True):
    """The training interpreter and what is installed in it, read without importing any of it."""

    python: Path
    sys_path: tuple[Path, ...] = ()
    # The interpreter's values for environment markers, `python_version` among them.
    markers: dict[str, str] = {}
    # By canonical name.
    packages: dict[str, Package] = {}

    @property
    def versions(self) -> dict[str, str]:
        return {name: package.version for name, package in self.packages.items()}
