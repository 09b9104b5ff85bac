"""What hosts say to each other: JSON, within a size limit, and never a command.

A message carries its sender's whole state rather than a change, so any of them may be lost or repeated.
"""

import hashlib
from collections.abc import Sequence
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from smrun.diagnose.model import Verdict

MAX_BYTES = 8 << 20
# The last two decisions of every job.
VERDICT, BYE = "verdict", "bye"
NOTHING = Raw(b"null")
Count = Annotated[int, Meta(ge=0)]


class Message(Struct, kw_only=True, omit_defaults=True):
    token: str


class Beat(Message, kw_only=True):
    """From a host to the leader."""

    host: str
    serial: Count
    # How many of the leader's decisions the host has.
    heard: Count = 0
    # Its part in the step that it waits on.
    step: str = ""
    offer: Raw = NOTHING
    status: Raw = NOTHING
    # The verdict that it asks for, having met a fault that ends the job.
    abort: Verdict | None = None
    # It has written its results and may be stopped.
    done: bool = False


class News(Message, kw_only=True):
    """From the leader to a host: the decisions from number `first` on, by name."""

    first: Count = 0
    decisions: list[tuple[str, Raw]] = []


M = TypeVar("M", bound=Message)


def job_token(name: str | None, hosts: Sequence[str]) -> str:
    """Keeps out the messages of other jobs. It is no secret: the job's network is the trust boundary."""
    return hashlib.sha256("\n".join([name or "", *sorted(hosts)]).encode(errors="replace")).hexdigest()[:24]


def parse(data: bytes, kind: type[M], token: str) -> M | None:
    """None for anything that is not this job's."""
    try:
        message = msgspec.json.decode(data, type=kind) if len(data) <= MAX_BYTES else None
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None
    return message if message and message.token == token else None
