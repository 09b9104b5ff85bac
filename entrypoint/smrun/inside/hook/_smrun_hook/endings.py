"""Tells the supervisor how the script ends, at that moment: the process itself may take long, or hang."""

from __future__ import annotations

import contextlib
import os
import sys
import time
import traceback
from types import FrameType, TracebackType
from typing import Any, NoReturn

from _smrun_hook.channel import Channel

_RECORD_CHARS = 30_000
_DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"


def _bounded(text: str) -> str:
    """Cut between words, so that no piece of a secret is left for which the mask would be too long."""
    half = _RECORD_CHARS // 2
    if len(text) <= _RECORD_CHARS:
        return text
    return f"{text[:half].rpartition(' ')[0]} ... {text[-half:].partition(' ')[2]}"


def _printed(error: BaseException) -> str:
    return "".join(traceback.format_exception(type(error), error, error.__traceback__))


def _root(frame: FrameType) -> FrameType:
    while frame.f_back:
        frame = frame.f_back
    return frame


class Endings:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._pid = os.getpid()
        self._told = False
        # The latest `sys.exit(n)`: its code, and the instruction that the outermost frame was at.
        self._exit_call: tuple[int, FrameType, int] | None = None
        self._real_hook, self._real_exit = sys.excepthook, sys.exit
        sys.excepthook, sys.exit = self._excepthook, self._exit

    def uninstall(self) -> None:
        if sys.excepthook == self._excepthook:
            sys.excepthook = self._real_hook
        if sys.exit == self._exit:
            sys.exit = self._real_exit

    def _tell(self, record: str, code: int, *, certain: bool) -> None:
        self._told = self._told or certain
        self._channel.send("record", text=_bounded(record), code=code, at=time.monotonic(), certain=certain)

    def _excepthook(self, kind: Any, error: BaseException, trace: TracebackType | None) -> None:
        # Libraries also call the hook to print an error that they have caught.
        with contextlib.suppress(Exception):
            if os.getpid() == self._pid and getattr(sys, "last_value", None) is error:
                self._tell(_printed(error), 130 if kind is KeyboardInterrupt else 1, certain=True)
        self._real_hook(kind, error, trace)

    def _exit(self, status: Any = None, /) -> NoReturn:
        with contextlib.suppress(Exception):
            if os.getpid() == self._pid:
                self._note_exit(status, sys._getframe(1))
        self._real_exit(status)

    def _note_exit(self, status: Any, caller: FrameType) -> None:
        """The script may yet catch it. An exception that is being handled is usually why it exits."""
        code = 0 if status is None else status & 0xFF if isinstance(status, int) else 1
        passes_on = self._exit_call and "multiprocessing" in caller.f_code.co_filename.split(os.sep)[-2:-1]
        root = _root(caller)
        self._exit_call = (code, root, root.f_lasti) if code else None
        if not code or passes_on:
            return
        record = "Traceback (most recent call last):\n" + "".join(traceback.format_stack(caller))
        record += f"SystemExit: {status}\n"
        if isinstance(handled := sys.exc_info()[1], Exception):
            record = _printed(handled) + _DURING + record
        self._tell(record, code, certain=False)

    def script_ended(self) -> None:
        """Called once the script's own code has ended, however that was."""
        # The script has replaced our hook.
        if not self._told and isinstance(error := getattr(sys, "last_value", None), BaseException):
            self._tell(_printed(error), 1, certain=False)
        # Had the script caught the SystemExit and gone on, its outermost frame would have moved.
        code, root, instruction = self._exit_call or (0, None, 0)
        uncaught = root is not None and root.f_lasti == instruction
        self._channel.send("leaving", code=code if uncaught else None)
