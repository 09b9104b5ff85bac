"""A small process between a launcher and a rank.

It tells the supervisor exactly how the rank ended, which only a parent can know. And it outlives the rank
until the supervisor hangs up, since a launcher that sees one rank fail kills the others within seconds.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal
from typing import NoReturn

from _smrun_hook.channel import Channel

_PR_SET_PDEATHSIG = 1
_PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}


def _wait(rank: int) -> int:
    while True:
        number = signal.sigwait({signal.SIGCHLD, *_PASSED_ON})
        if number != signal.SIGCHLD:
            os.kill(rank, number)
        elif (ended := os.waitpid(rank, os.WNOHANG))[0]:
            return os.waitstatus_to_exitcode(ended[1])


def _keep(rank: int, channel: Channel) -> NoReturn:
    code = 1
    try:
        code = _wait(rank)
        channel.send("exit", code=code)
        channel.closes_within(None)
        if code < 0:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            if code != -signal.SIGKILL:
                signal.signal(-code, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
            os.kill(os.getpid(), -code)
    finally:
        os._exit(code if code >= 0 else 128 - code)


def fork(channel: Channel) -> None:
    """Returns in the child, which is the rank from now on."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, *_PASSED_ON})
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        if rank := os.fork():
            _keep(rank, channel)
        # In a group of its own, a signal to the keeper's group reaches it once and not twice.
        os.setpgid(0, 0)
        with contextlib.suppress(ImportError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
