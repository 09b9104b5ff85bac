"""A thread that tells the supervisor where the rank is, about once a second."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import os
import signal
import sys
from types import FrameType

from _smrun_hook import collectives
from _smrun_hook.channel import Channel
from _smrun_hook.endings import Endings

# Makes faulthandler write the stacks while another thread holds the GIL. It is sent to this thread alone,
# so that it interrupts nothing of the script's.
STACK_SIGNAL = signal.SIGRTMIN + 7
_INTERVAL_S = 1.0
_INNERMOST, _OUTERMOST = 30, 10


def _stack(frame: FrameType | None) -> list[tuple[str, int, str]]:
    """Outermost first."""
    stack = []
    while frame:
        stack.append((frame.f_code.co_filename[-300:], frame.f_lineno or 0, frame.f_code.co_name[:100]))
        frame = frame.f_back
    del stack[_INNERMOST:-_OUTERMOST]
    return stack[::-1]


class Watcher:
    def __init__(self, channel: Channel, endings: Endings) -> None:
        self._channel, self._endings = channel, endings
        self._pid = os.getpid()
        threading = sys.modules.get("threading")
        self._main = threading.main_thread().ident if threading else _thread.get_ident()
        self._last: list[tuple[str, int, str]] = []
        self._recorder = collectives.Recorder()
        self._ended = False
        # Held while sampling. A thread that is inside torch when the interpreter ends aborts the process.
        self._busy = _thread.allocate_lock()

    def start(self) -> None:
        """A bare thread is in none of `threading`'s lists, and with signals blocked it takes none of them."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {STACK_SIGNAL})
        try:
            _thread.start_new_thread(self._run, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        atexit.register(self._at_exit)

    def _run(self) -> None:
        self._channel.send("watching", thread=_thread.get_native_id(), signal=STACK_SIGNAL)
        while not self._channel.closes_within(_INTERVAL_S):
            with self._busy, contextlib.suppress(Exception):
                self._sample()
        # The supervisor has died, and nothing else would end this rank.
        os.kill(self._pid, signal.SIGKILL)

    def _sample(self) -> None:
        stack = _stack(sys._current_frames().get(self._main))
        # Python waits there for the threads that the script has left running.
        if stack and stack[0][2] == "_shutdown":
            self._end()
        still, self._last = stack == self._last, stack
        self._channel.send(
            "sample",
            wait=False,
            stack=stack,
            in_collective=collectives.in_collective(stack),
            spins=collectives.spins(stack),
            **(self._recorder.read() if still else {}),
        )

    def _end(self) -> None:
        if not self._ended:
            self._ended = True
            self._endings.script_ended()

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            self._busy.acquire(timeout=5)
            with contextlib.suppress(Exception):
                self._end()
