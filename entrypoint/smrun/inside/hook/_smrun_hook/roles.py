"""Decides whether this process is a rank.

Variables cannot tell, since a rank's children inherit them. A process is a rank when smrun started it
(`direct`), when a launcher of the user's did (`launched`), or once it is in a process group (`joined`).
"""

from __future__ import annotations

import os
import sys

from _smrun_hook import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_LAUNCHERS = {
    *(b"torchrun", b"torch.distributed.run", b"torch.distributed.launch", b"deepspeed.launcher.launch"),
    *(
        b"accelerate",
        b"accelerate-launch",
        b"accelerate.commands.launch",
        b"accelerate.commands.accelerate_cli",
    ),
    *(b"mpirun", b"mpiexec", b"orterun", b"orted", b"prterun", b"prted"),
}


def _words(pid: int, file: str) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/{file}", "rb") as opened:
            return opened.read().split(b"\0")
    except OSError:
        return []


def _program(argv: list[bytes]) -> bytes:
    """What a command line runs: for Python, the script or module."""
    if argv and not os.path.basename(argv[0]).startswith(b"python"):
        return argv[0]
    return next((word for word in argv[1:] if word == b"-c" or not word.startswith(b"-")), b"")


def _is_launcher(pid: int) -> bool:
    return os.path.basename(_program(_words(pid, "cmdline"))) in _LAUNCHERS


def _started_by_a_launcher() -> bool:
    """Launchers run helpers too, with -c. One that runs within the user's script has no telling name."""
    if sys.argv[:1] == ["-c"] or _is_launcher(os.getpid()):
        return False
    mark, inherited = os.environb.get(b"TORCHELASTIC_ERROR_FILE"), None
    if mark and (inherited := _words(os.getppid(), "environ")):
        return b"TORCHELASTIC_ERROR_FILE=" + mark not in inherited
    return _is_launcher(os.getppid())


def script() -> str:
    return os.fsdecode(_program(_words(os.getpid(), "cmdline")))


def _watch_for_a_group(c10d: ModuleType) -> None:
    """This private function ends `init_process_group`, so that nothing of ours is in its tracebacks."""
    update = c10d._update_default_pg

    def update_and_tell(group: Any) -> None:
        update(group)
        if group is not None:
            try:
                from _smrun_hook import rank

                rank.joined(group.rank(), group.size())
            except Exception:
                pass

    c10d._update_default_pg = update_and_tell  # type: ignore[attr-defined]


def take_role() -> None:
    imports.after("torch.distributed.distributed_c10d", _watch_for_a_group)
    direct = os.environ.pop("SMRUN_DIRECT", "")
    if direct or _started_by_a_launcher():
        from _smrun_hook import rank

        rank.register("direct" if direct else "launched", kept=direct != "alone")
