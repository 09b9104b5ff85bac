"""The loop that runs beside the ranks: tell the leader how they are, and do as it decides."""

import select
import time
from collections.abc import Callable
from typing import Protocol

import msgspec
from msgspec import Struct, structs

from smrun.base import log
from smrun.cluster.link import Cluster
from smrun.cluster.messages import VERDICT
from smrun.diagnose.model import Verdict
from smrun.job.options import Options
from smrun.supervise import hangs
from smrun.supervise.host import Host
from smrun.supervise.judge import judge
from smrun.supervise.signals import Signals
from smrun.supervise.status import TICK_S, HostStatus, View
from smrun.supervise.stop import SAVE_S

# While a failure or a stop is under way, deadlines matter more than CPU time.
_URGENT_S = 0.1
_MOST_HANG_REPORTS = 20
_STOP = "stop"


class Outcome(Struct, frozen=True):
    verdict: Verdict
    restart: bool = False


class Witness(Protocol):
    """What keeps the record of the job."""

    def event(self, what: str) -> None: ...
    def stamp(self, status: HostStatus) -> HostStatus: ...
    def observe(self, view: View) -> None: ...
    def share(self, cluster: Cluster) -> None: ...


class _Leader:
    def __init__(self, cluster: Cluster, options: Options, attempt: int, witness: Witness) -> None:
        self._cluster, self._options, self._attempt, self._witness = cluster, options, attempt, witness
        self._known: dict[str, tuple[float, HostStatus]] = {}
        self._reports = 0
        self._reported = False
        self._next_hang_search = 0.0

    def _views(self, now: float) -> list[View]:
        for host, (raw, came) in self._cluster.statuses().items():
            if host not in self._known or self._known[host][0] != came:
                self._known[host] = (came, msgspec.json.decode(raw, type=HostStatus))
                if host != self._cluster.host:
                    self._witness.observe(View(host, self._known[host][1], now - came))
        known = ((host, *self._known[host]) for host in self._cluster.hosts if host in self._known)
        return [
            View(host, status, now - came) for host, came, status in known if status.attempt == self._attempt
        ]

    def _hang(self, views: list[View], now: float) -> Verdict | None:
        if now < self._next_hang_search or len(views) < len(self._cluster.hosts):
            return None
        self._next_hang_search = now + TICK_S / 4
        hang = hangs.find_hang(views, self._options)
        if hang and hang.final:
            return hang.verdict
        lasting = hang is not None and hang.idle >= hangs.REPORT_S
        if hang and lasting and not self._reported and self._reports < _MOST_HANG_REPORTS:
            self._cluster.announce(f"hang-{self._attempt}-{self._reports}", hang.verdict)
            self._reports += 1
        self._reported = lasting
        return None

    def decide(self, now: float) -> bool:
        """Says whether something is under way that needs another look soon."""
        views = self._views(now)
        if stopping := any(view.status.stopping for view in views):
            self._cluster.announce(_STOP, True)
        verdict = judge(views, len(self._cluster.hosts)) or (None if stopping else self._hang(views, now))
        if verdict is None:
            return any(failure.counts for view in views for failure in view.status.failures)
        curable = verdict.diagnosis is not None and verdict.diagnosis.curable and not stopping
        if curable and self._attempt < self._options.max_restarts:
            self._cluster.announce(f"restart-{self._attempt}", verdict)
        else:
            self._witness.share(self._cluster)
            self._cluster.announce(VERDICT, verdict)
        return False


def _wait(fds: list[int], seconds: float) -> set[int]:
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return {fd for fd, _ in poller.poll(max(seconds, 0) * 1000)}


def _look(host: Host, now: float) -> None:
    try:
        host.look(now)
    except Exception as error:  # A fault of the watchdog's own must not end a job.
        log.debug(f"the watchdog failed to look at the ranks: {error!r}")


def _report_hang(verdict: Verdict, options: Options) -> None:
    assert verdict.diagnosis
    limit = options.hang_timeout
    ends = f"ends the job after {limit:g} s" if limit else "is 0, so the job goes on"
    ends = "is unset, so the process group's own timeout ends the job" if limit is None else ends
    log.warn(f"{verdict.diagnosis.error} smrun_hang_timeout {ends}.\n{verdict.details}")


def supervise(
    host: Host,
    cluster: Cluster,
    signals: Signals,
    options: Options,
    attempt: int,
    witness: Witness,
    on_stop: Callable[[], None],
) -> Outcome:
    leader = _Leader(cluster, options, attempt, witness) if cluster.is_leader else None
    status, reports = HostStatus(), 0
    next_look = wake_at = time.monotonic()
    while True:
        ready = _wait([signals.bell.fd, *host.ranks.fds], wake_at - time.monotonic())
        signals.bell.clear()
        news, now = host.collect(ready), time.monotonic()
        if signals.stop or cluster.heard(_STOP, bool):
            if not host.stopping:
                log.info(f"stopping: the script gets SIGTERM, and {SAVE_S} s to save")
                on_stop()
            host.stop(now, at_once=signals.impatient)
        if due := now >= next_look:
            next_look = now + TICK_S
            _look(host, now)
        unsettled = any(not failure.final for failure in status.failures) or (
            host.stopping and not status.done
        )
        if news or due or unsettled or host.stopping != status.stopping:
            status = witness.stamp(structs.replace(host.status(time.monotonic()), attempt=attempt))
            witness.observe(View(cluster.host, status))
            cluster.publish(status)
        urgent = bool(leader and not cluster.verdict and leader.decide(time.monotonic()))

        while hang := cluster.heard(f"hang-{attempt}-{reports}", Verdict):
            reports += 1
            witness.event("hang reported")
            _report_hang(hang, options)
        # A host that is lost during a stop must not cut short those that are still saving.
        if (verdict := cluster.verdict) and (status.done or not host.stopping):
            return Outcome(verdict)
        if cause := cluster.heard(f"restart-{attempt}", Verdict):
            return Outcome(cause, restart=True)
        soon = urgent or any(not failure.final for failure in status.failures)
        wake_at = min(next_look, now + (_URGENT_S if soon else 5 * _URGENT_S if host.stopping else TICK_S))
