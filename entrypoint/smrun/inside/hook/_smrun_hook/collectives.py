"""Whether a rank waits for others: by its stack, and by torch's flight recorder."""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Sequence
from typing import Any

_WAITS_FOR_PEERS = ("torch/distributed/distributed_c10d.py", "torch/distributed/rendezvous.py")
# mpi4py is compiled, so that its calls leave no frame.
_MPI_CALL = re.compile(
    r"\.(barrier|bcast|(all)?(reduce|gatherv?)|scatterv?|alltoallv?|(send)?recv|reduce_scatter)\(",
    re.IGNORECASE,
)


def in_collective(stack: Sequence[tuple[str, int, str]]) -> bool:
    if not stack:
        return False
    file, line, function = stack[-1]
    if file.endswith(_WAITS_FOR_PEERS):
        return function != "destroy_process_group"
    if "mpi4py.MPI" not in sys.modules:
        return False
    return "/lib/python" not in file and bool(_MPI_CALL.search(linecache.getline(file, line)))


def spins(stack: Sequence[tuple[str, int, str]]) -> bool:
    """CUDA, MPI and torch's rendezvous wait by polling, so that a waiting rank looks busy."""
    if any(function in ("init_process_group", "new_group") for _, _, function in stack):
        return True
    return "mpi4py.MPI" in sys.modules or bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))


def _dumps(*, entries: bool) -> list[dict[str, Any]]:
    """NCCL has a recorder of its own."""
    import pickle

    c10d = sys.modules.get("torch._C._distributed_c10d")
    readers = (getattr(c10d, name, None) for name in ("_dump_fr_trace", "_dump_nccl_trace"))
    return [pickle.loads(read(entries, False, False)) for read in readers if read]


class Recorder:
    """Its counters cost about a millisecond, and its entries sixty: those are read once a wait has lasted."""

    def __init__(self) -> None:
        self._counters: list[tuple[int, int]] = []
        self._pending: list[dict[str, Any]] | None = None

    def read(self) -> dict[str, Any]:
        groups = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "GroupMember", None)
        if groups is None or groups.WORLD is None:
            return {}
        counters = [
            (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
            for dump in _dumps(entries=False)
            for status in dump.get("pg_status", {}).values()
        ]
        behind = any(enqueued > completed for enqueued, completed in counters)
        if counters != self._counters:
            self._counters, self._pending = counters, None
        elif behind and self._pending is None:
            self._pending = self._unfinished()
        return {"progress": sum(map(sum, counters)), "behind": behind, "pending": self._pending or []}

    def _unfinished(self) -> list[dict[str, Any]]:
        """The oldest of each group."""
        oldest: dict[str, dict[str, Any]] = {}
        for dump in _dumps(entries=True):
            for entry in dump.get("entries", ()):
                if not entry.get("retired") and entry.get("state") != "completed":
                    group = str(entry["process_group"][0])
                    oldest.setdefault(
                        group,
                        {
                            "group": group,
                            "number": None if entry.get("is_p2p") else entry["collective_seq_id"],
                            "name": entry["profiling_name"].rpartition(":")[2],
                            "timeout": entry.get("timeout_ms", 0) / 1000,
                        },
                    )
        return list(oldest.values())[:8]
