"""What checks and script rules return."""

from typing import Literal

from msgspec import Struct

Status = Literal["pass", "warn", "fail", "skip"]


class Check(Struct, frozen=True):
    """One self-check on one host. For `skip`, `seen` gives the reason."""

    name: str
    status: Status
    seen: str
    expected: str = ""
    fix: str = ""
    host: str = ""


class Finding(Struct, frozen=True):
    """One mistake in the user's code. `file` is relative to the source folder."""

    rule: str
    status: Status
    file: str
    line: int
    message: str
    fix: str
