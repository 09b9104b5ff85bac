"""Interleaved runs, and their medians."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import TypeVar

T = TypeVar("T")
Row = tuple[str, ...]


def interleaved(runs: int, contenders: Mapping[str, Callable[[Path], T]]) -> dict[str, list[T]]:
    """Each round runs every contender once, in a new folder, starting with another one each time."""
    names = list(contenders)
    results: dict[str, list[T]] = {name: [] for name in names}
    for turn in range(runs):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            with tempfile.TemporaryDirectory(prefix="smrun-bench-", ignore_cleanup_errors=True) as folder:
                results[name].append(contenders[name](Path(folder)))
    return results


def spread(values: Sequence[float], unit: str, digits: int = 1) -> str:
    return f"{median(values):.{digits}f} {unit} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    return f"{median(ours) / median(theirs):.2f} x"
