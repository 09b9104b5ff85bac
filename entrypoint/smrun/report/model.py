"""report.json. Users store it: add fields with defaults, and never rename or remove one."""

from typing import Any

from msgspec import Struct

from smrun.base.records import Check, Finding
from smrun.diagnose.model import Verdict

FORMAT_VERSION = 1
# The event from which the timeline shows a host as running.
SCRIPT_STARTED = "started the script"


class Event(Struct, frozen=True):
    # Seconds since the reporting host started.
    at: float
    host: str
    what: str


class Usage(Struct, frozen=True):
    """One rank and its children at one moment."""

    at: float
    cpu_cores: float
    memory: int
    gpu_percent: float | None = None
    gpu_memory: int | None = None
    # The share of samples, from 0 to 1, that found the rank waiting in a collective.
    waiting: float = 0


class RankUsage(Struct, frozen=True):
    host: str
    rank: int
    samples: list[Usage]


class Move(Struct, frozen=True):
    """A package that an install added (no `before`), replaced or removed (no `after`)."""

    name: str
    before: str | None
    after: str | None


class Report(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    smrun_version: str
    # ISO 8601, UTC.
    started: str
    host: str = ""
    # name, hosts, instance_type, program, hyperparameters, channels and options.
    job: dict[str, Any] = {}
    versions: dict[str, str] = {}
    version_changes: list[Move] = []
    checks: list[Check] = []
    findings: list[Finding] = []
    # As `smrun plan --json` prints it, less `env`.
    plan: dict[str, Any] = {}
    timeline: list[Event] = []
    usage: list[RankUsage] = []
    restarts: int = 0
    verdict: Verdict | None = None
    # The text of the failure file.
    reason: str = ""
