"""Checkpoints as one host sees them, and the hosts' common choice."""

from typing import Literal

from msgspec import Struct

Kind = Literal["trainer", "accelerate", "deepspeed", "lightning", "dcp", "torch"]


class Checkpoint(Struct, frozen=True, kw_only=True):
    # Relative to the folder that was scanned; "." when that folder is itself the checkpoint.
    path: str
    kind: Kind
    step: int | None = None
    mtime: float = 0
    complete: bool
    # Why it is not complete, as a clause: "optimizer.pt is cut short".
    problem: str = ""
    # It holds just what ranks other than 0 write, as it does on every host but the first.
    share: bool = False


class Choice(Struct, frozen=True):
    path: str | None = None
    warnings: tuple[str, ...] = ()
