"""Work that may block for long, done so that a stop or another host's verdict still ends the job at once."""

import select
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from smrun.cluster.link import Cluster, Ended
from smrun.diagnose.causes import known
from smrun.diagnose.model import Verdict
from smrun.steps.vetting import Doomed
from smrun.supervise.signals import Signals

T = TypeVar("T")


class Task(Generic[T]):
    """Unlike an executor's, its thread does not keep the process from exiting."""

    def __init__(self, work: Callable[[], T], on_end: Callable[[], None]) -> None:
        self._values: list[T] = []
        self._error: BaseException | None = None
        self.ended = threading.Event()
        threading.Thread(target=self._run, args=(work, on_end), daemon=True).start()

    def _run(self, work: Callable[[], T], on_end: Callable[[], None]) -> None:
        try:
            self._values.append(work())
        except BaseException as error:
            self._error = error
        self.ended.set()
        on_end()

    def result(self) -> T:
        """The work has its own deadlines."""
        self.ended.wait()
        if self._error:
            raise self._error
        return self._values[0]


def in_background(work: Callable[[], T]) -> Task[T]:
    return Task(work, lambda: None)


def unless_ended(work: Callable[[], T], cluster: Cluster, signals: Signals) -> T:
    task = Task(work, signals.bell.ring)
    while True:
        signals.bell.clear()
        if cluster.verdict:
            raise Ended
        if signals.stop:
            diagnosis = known("stopped", "The job was stopped by SIGTERM before the script started.")
            raise Doomed(Verdict(exit_code=143, diagnosis=diagnosis, host=cluster.host))
        if task.ended.is_set():
            return task.result()
        select.select([signals.bell.fd], [], [])
