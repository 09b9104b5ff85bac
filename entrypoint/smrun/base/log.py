"""smrun's own lines: prefixed, masked, and never in the middle of a script's line."""

import os
import select
import threading

from smrun.base.secrets import mask

LEVELS = ("debug", "info", "warning", "error")

# Whoever writes to the log holds this from the start of a line to its end.
lock = threading.RLock()


class _Settings:
    level = "info"
    fd = 1


def configure(level: str | None = None, *, fd: int | None = None) -> None:
    """`fd=2` keeps stdout free for a command's JSON."""
    _Settings.level = level or _Settings.level
    _Settings.fd = fd or _Settings.fd


def write(data: bytes | memoryview) -> None:
    """Writes bytes as they are. A log that is closed or full does not stop the job."""
    view = memoryview(data)
    with lock:
        while view:
            try:
                view = view[os.write(_Settings.fd, view) :]
            except BlockingIOError:
                select.select([], [_Settings.fd], [], 1)
            except OSError:
                return


def _emit(level: str, label: str, message: str) -> None:
    if LEVELS.index(level) >= LEVELS.index(_Settings.level):
        lines = (label + mask(message)).splitlines()
        write("".join(f"smrun: {line}\n" for line in lines).encode(errors="backslashreplace"))


def debug(message: str) -> None:
    _emit("debug", "", message)


def info(message: str) -> None:
    _emit("info", "", message)


def warn(message: str) -> None:
    _emit("warning", "warning: ", message)


def error(message: str) -> None:
    _emit("error", "error: ", message)
