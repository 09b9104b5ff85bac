"""How busy the GPUs are just now."""

from collections.abc import Sequence
from typing import Any

from smrun.machine import nvml


def gpu_usage(indices: Sequence[int]) -> dict[int, tuple[float, int]]:
    """Percent busy and bytes used, by NVML's index. Empty when NVML cannot tell."""

    def read(library: Any) -> dict[int, tuple[float, int]]:
        handles = {index: library.nvmlDeviceGetHandleByIndex(index) for index in indices}
        return {
            index: (float(library.nvmlDeviceGetUtilizationRates(handle).gpu), nvml.memory(library, handle)[1])
            for index, handle in handles.items()
        }

    try:
        return nvml.ask(read, timeout=2) if indices else {}
    except nvml.NvmlError:
        return {}
