"""What the hook in a rank, and its keeper, tell the supervisor. Times are this machine's monotonic clock."""

from typing import Literal

import msgspec
from msgspec import Struct

MAX_BYTES = 256 << 10


class _Message(Struct, frozen=True, tag_field="kind", tag=str.lower):
    pass


class Hello(_Message, frozen=True):
    """Comes with descriptors: the file for faulthandler's dumps, and a direct rank's stdout and stderr."""

    role: Literal["direct", "launched", "joined"]
    pid: int
    keeper: int | None
    launcher: int
    script: str
    rank: int | None
    local_rank: int | None
    world_size: int | None
    local_world_size: int | None


class Watching(_Message, frozen=True):
    """That signal, to that thread, makes the rank write its stacks."""

    thread: int
    signal: int


class Group(_Message, frozen=True):
    rank: int
    world_size: int


class Pending(Struct, frozen=True):
    """A collective that has begun and not ended. Group "0" is that of all ranks."""

    group: str
    number: int | None
    name: str
    timeout: float


class Sample(_Message, frozen=True):
    stack: list[tuple[str, int, str]] = []
    in_collective: bool = False
    spins: bool = False
    # From the flight recorder, which is read only while the stack is still.
    progress: int | None = None
    behind: bool = False
    pending: list[Pending] = []


class Record(_Message, frozen=True):
    """An exception, or a `sys.exit` call. One that is not certain counts once the exit code bears it out."""

    text: str
    code: int
    at: float
    certain: bool


class Leaving(_Message, frozen=True):
    """The script's own code has ended; with this exit code, where that is known and not 0."""

    code: int | None


class Exit(_Message, frozen=True):
    # The exit code, or minus the signal.
    code: int


Message = Hello | Watching | Group | Sample | Record | Leaving | Exit
_DECODER = msgspec.json.Decoder(Message)


def parse(data: bytes) -> Message | None:
    try:
        message: Message = _DECODER.decode(data)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None
    return message
