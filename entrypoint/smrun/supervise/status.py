"""What each host tells the leader while its ranks run. Times are ages, so that clocks need not agree."""

from typing import Literal

from msgspec import Struct

from smrun.diagnose.model import Diagnosis, Frame
from smrun.report.model import Usage
from smrun.supervise.rank_messages import Pending

# How often a host reports, and after how long the leader no longer judges by a report.
TICK_S = 2.0
STALE_S = 5.0


class RankState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    rank: int
    # `finished` is with exit code 0. One that failed keeps the state in which it was last seen.
    state: Literal["running", "waiting", "leaving", "finished"] = "running"
    # Seconds for which its whole process tree has done nothing.
    idle: float = 0
    place: Frame | None = None
    # Outermost first. Only an idle rank sends it.
    stack: list[Frame] = []
    pending: list[Pending] = []
    usage: Usage | None = None


class Failure(Struct, frozen=True, kw_only=True):
    # None for a launcher or a wrapper.
    rank: int | None
    age: float
    exit_code: int
    diagnosis: Diagnosis
    # It fails the job. A rank of the user's own launcher does not yet, while the wrapper may run it again.
    counts: bool = True
    # The process has ended, or has had its time to.
    final: bool = True
    # It is what a process does when told to stop: SIGTERM's own effect, or a plain exit.
    orderly: bool = False


class HostStatus(Struct, frozen=True, kw_only=True, omit_defaults=True):
    attempt: int = 0
    # Seconds since the host started.
    clock: float = 0
    # The first of the hosts that it trains with.
    world: str = ""
    # Ranks that smrun has started have yet to report.
    starting: bool = False
    done: bool = False
    # mpirun has ended well, and with it the ranks of all hosts.
    world_done: bool = False
    stopping: bool = False
    # Seconds for which the processes outside any rank's tree have done nothing.
    idle: float = 0
    ranks: list[RankState] = []
    failures: list[Failure] = []
    events: list[tuple[float, str]] = []


class View(Struct, frozen=True):
    """A host's status as the leader has it."""

    host: str
    status: HostStatus
    # Seconds since it came.
    age: float = 0
