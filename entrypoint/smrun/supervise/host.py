"""One attempt on one host: its processes, and the status that they add up to."""

import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from smrun.base import log
from smrun.base.text import counted
from smrun.diagnose.causes import known
from smrun.diagnose.model import Diagnosis
from smrun.launch.model import Plan
from smrun.supervise import processes, start
from smrun.supervise.failures import Examiner, ended_by_its_starter, ending, run_again
from smrun.supervise.ranks import Rank, Ranks
from smrun.supervise.relay import Relay, Stream
from smrun.supervise.ssh import Server
from smrun.supervise.status import Failure, HostStatus
from smrun.supervise.stop import SAVE_S, Stop
from smrun.supervise.warm import Warm
from smrun.supervise.watchdog import Watchdog

# A wrapper's `tee` may still hold its last lines when the wrapper has exited.
_LAST_LINES_S = 0.3


@dataclass(frozen=True)
class Setup:
    plan: Plan
    # The script's whole environment.
    env: Mapping[str, str]
    code_dir: Path
    scratch: Path
    # NVML's indices, in the order of local ranks.
    gpus: tuple[int, ...]
    # Called for each rank that a launcher of the user's starts.
    on_foreign_rank: Callable[[], object]
    explain: Callable[[Diagnosis], Diagnosis]


class Host:
    def __init__(self, setup: Setup, extra_env: Mapping[str, str]) -> None:
        self._setup, self._plan = setup, setup.plan
        topology = setup.plan.topology
        self._relay = Relay()
        self.ranks = Ranks(self._relay, topology.node_rank, self._greet)
        self._env = {**setup.env, **extra_env, "SMRUN_SOCKET": self.ranks.address}
        self._examiner = Examiner(str(setup.code_dir), self._relay, setup.explain)
        self._watchdog = Watchdog(time.monotonic(), str(setup.code_dir), setup.gpus, topology.master_port)
        # How many ranks we start that have the hook.
        self._expected = topology.local_ranks if setup.plan.target.is_python else 0
        self._ssh: Server | None = None
        self._entry: subprocess.Popen[bytes] | None = None
        self._entry_output: list[Stream] = []
        self._entry_ended_at = 0.0
        self._has_foreign_ranks = self._said_small_world = False
        self._stop: Stop | None = None
        self._overdue: Failure | None = None
        start.write_files(setup.plan, self._env, setup.code_dir, setup.scratch)

    def start(self, warm: Warm, ssh: Server | None) -> None:
        self._ssh = ssh
        if started := start.start(self._plan, self._env, self._setup.code_dir, self._setup.scratch, warm):
            self._entry, self._entry_output = started[0], [self._relay.add(started[1])]

    def _greet(self, rank: Rank) -> None:
        if self._ssh:
            self._ssh.close()
        if rank.direct:
            return
        self._has_foreign_ranks = True
        for earlier in [each for each in self.ranks.all if run_again(each, rank)]:
            self.ranks.forget(earlier)
        self._setup.on_foreign_rank()
        size, hosts = rank.hello.world_size or 1, len(self._plan.topology.hosts)
        room = hosts * (len(self._setup.gpus) or rank.hello.local_world_size or 1)
        if rank.hello.role == "launched" and size < room and not self._said_small_world:
            self._said_small_world = True
            log.warn(
                f"the job's own launcher starts a world of {counted(size, 'rank')}, smaller than the "
                f"cluster, which has room for {room} on {counted(hosts, 'host')}: hosts train apart, or GPUs "
                "stay idle. Fix: give that launcher the size of SM_HOSTS, this host's place in it, "
                "MASTER_ADDR and SM_NUM_GPUS."
            )

    def collect(self, ready: set[int]) -> bool:
        """Takes in exits and messages. Says whether anything has happened that the leader should hear."""
        ended = dict(processes.reap())
        news = self.ranks.receive(None if ended else ready)
        for rank in self.ranks.all:
            if rank.pid in ended:
                rank.end(ended[rank.pid])
        if self._entry and self._entry.pid in ended:
            self._entry.returncode, self._entry_ended_at = ended[self._entry.pid], time.monotonic()
        # With a rank that has no hook, only the launcher's own end will tell that all have finished.
        unhooked = len(self._direct) < self._expected
        for rank in () if self._stop and self._live else self.ranks.all:
            if not rank.alive and (not rank.direct or (unhooked and rank.code == 0)):
                self.ranks.release(rank)
        return news or bool(ended)

    @property
    def _direct(self) -> list[Rank]:
        return [rank for rank in self.ranks.all if rank.direct]

    def _is_wrapper(self, rank: Rank) -> bool:
        return rank.direct and self._has_foreign_ranks and rank.group_size is None

    @property
    def _working(self) -> list[Rank]:
        return [rank for rank in self.ranks.all if not self._is_wrapper(rank)]

    @property
    def _live(self) -> list[Rank]:
        return [rank for rank in self._working if rank.alive]

    @property
    def _entry_over(self) -> bool:
        """What we started has run its course. Our launcher itself is held up by the keepers."""
        if self._expected and len(self._direct) >= self._expected:
            return not any(rank.alive for rank in self._direct)
        return self._entry.returncode is not None if self._entry else not self._expected

    @property
    def stopping(self) -> bool:
        return self._stop is not None

    def stop(self, now: float, *, at_once: bool = False) -> None:
        """To be called again and again, until the host is done."""
        self._stop = self._stop or Stop(now)
        wrappers = [rank.pid for rank in self._direct if self._is_wrapper(rank) and rank.alive]
        if not self._direct and self._entry and self._entry.returncode is None:
            wrappers = [self._entry.pid]
        self._stop.advance(now, self._working, wrappers)
        if (at_once or now > self._stop.deadline) and not self._done:
            when = "when told again" if at_once else f"{SAVE_S} s later"
            error = (
                f"The job was stopped by SIGTERM, and the script was still running {when}, so it was killed."
            )
            late = next(iter(self._live), None)
            place = self._watchdog.state(late, now, failed=True).place if late else None
            self._overdue = Failure(
                rank=late.number if late else None,
                age=0,
                exit_code=137,
                diagnosis=known("stopped", error, place),
            )
            processes.kill_all()

    @property
    def _done(self) -> bool:
        if self._overdue:
            return True
        if self._stop:
            entry_runs = self._entry is not None and self._entry.returncode is None and not self._direct
            return not (entry_runs or any(rank.alive for rank in self.ranks.all) or self._stop.waits())
        # A server that the script left running may have a process group too, and never ends by itself.
        awaited = (rank.hello.role != "joined" or self._script_is_in_a_group for rank in self._live)
        return self._entry_over and not any(awaited)

    @property
    def _script_is_in_a_group(self) -> bool:
        """Then the ranks that it has started are its peers, as Lightning's are, and it is no wrapper."""
        return any((rank.group_size or 1) > 1 for rank in self._direct)

    @property
    def _shared_output(self) -> list[Stream]:
        return [*self._entry_output, *(stream for rank in self._direct for stream in rank.streams)]

    def _rank_failures(self, now: float) -> Iterator[Failure]:
        for rank in self.ranks.all:
            # A script's own helper, in a group of one, may be free to fail.
            helper = rank.hello.role == "joined" and rank.group_size == 1 and self._direct
            if helper or ended_by_its_starter(rank, self.ranks.all):
                continue
            if failure := self._examiner.of_rank(rank, self._shared_output, now):
                counts = rank.direct or self._entry_over or self._script_is_in_a_group
                number = None if self._is_wrapper(rank) else rank.number
                yield structs.replace(failure, rank=number, counts=counts and failure.final)

    def _failures(self, now: float) -> list[Failure]:
        if self._overdue:
            return [self._overdue]
        failures = list(self._rank_failures(now))
        entry = self._entry
        if entry and entry.returncode and not any(rank.pid == entry.pid for rank in self.ranks.all):
            own = self._examiner.of_launcher(entry.returncode, now - self._entry_ended_at, self._entry_output)
            alone = self._plan.launcher == "python" and not self._has_foreign_ranks
            failures.append(structs.replace(own, rank=self._plan.topology.node_rank) if alone else own)
        # A launcher or a wrapper that fails after its ranks did only repeats them, unless one left no trace.
        traceless = any(
            not (rank.alive or rank.leaving or rank.code is not None or ending(rank))
            for rank in self.ranks.all
        )
        repeats = any(failure.rank is not None for failure in failures) and not traceless
        if repeats or (self._direct and self._plan.launcher != "python" and not self._has_foreign_ranks):
            return [failure if failure.rank is not None else _secondary(failure) for failure in failures]
        return failures

    def look(self, now: float) -> None:
        ours = [self._entry.pid] if self._entry and self._plan.launcher != "python" else []
        wrappers = [stream for rank in self._direct if self._is_wrapper(rank) for stream in rank.streams]
        printed = sum(stream.count for stream in (*self._entry_output, *wrappers))
        self._watchdog.look(now, self._working, launchers=ours, printed=printed, blocked=self._relay.busy)

    def status(self, now: float) -> HostStatus:
        return HostStatus(
            world=self._plan.topology.hosts[0],
            starting=len(self._direct) < self._expected,
            done=self._done,
            world_done=self._plan.launcher == "mpirun"
            and self._entry is not None
            and self._entry.returncode == 0,
            stopping=self.stopping,
            idle=self._watchdog.others_idle,
            ranks=[self._watchdog.state(rank, now, failed=bool(ending(rank))) for rank in self._working],
            failures=self._failures(now),
        )

    def close(self) -> None:
        """Ends every process, and passes on their last lines."""
        if self._plan.launcher == "python" and self._entry_over:
            self._relay.await_end(_LAST_LINES_S)
        if self._ssh:
            self._ssh.close()
        processes.kill_all()
        if self._entry and self._entry.returncode is None:
            self._entry.returncode = -9
        self._relay.close()
        self.ranks.close()


def _secondary(failure: Failure) -> Failure:
    return structs.replace(failure, diagnosis=structs.replace(failure.diagnosis, secondary=True))
