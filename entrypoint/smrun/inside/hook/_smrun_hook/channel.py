"""A rank's connection to the supervisor. `supervise/rank_messages.py` describes what it carries."""

from __future__ import annotations

import contextlib
import json
import os
import select
import socket
from collections.abc import Sequence


class Channel:
    def __init__(self) -> None:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.connect("\0" + os.environ["SMRUN_SOCKET"])
        # A bare descriptor stays open to the process's very end, and raises no ResourceWarning.
        self._fd = connection.detach()
        self._inode = os.fstat(self._fd).st_ino

    def _is_ours(self) -> bool:
        """A script may have closed every descriptor, and another file may have its number now."""
        try:
            return os.fstat(self._fd).st_ino == self._inode
        except OSError:
            return False

    def send(self, kind: str, *, fds: Sequence[int] = (), wait: bool = True, **fields: object) -> None:
        if not self._is_ours():
            return
        data = json.dumps({"kind": kind, **fields}, ensure_ascii=False).encode(errors="replace")
        rights = b"".join(fd.to_bytes(4, "little") for fd in fds)
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=self._fd)
        with contextlib.suppress(OSError):
            connection.sendmsg(
                [data],
                [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if fds else [],
                socket.MSG_NOSIGNAL | (0 if wait else socket.MSG_DONTWAIT),
            )
        connection.detach()

    def closes_within(self, seconds: float | None) -> bool:
        """Whether the supervisor has hung up."""
        poller = select.poll()
        if self._is_ours():
            poller.register(self._fd, select.POLLHUP)
        return bool(poller.poll(None if seconds is None else seconds * 1000)) and self._is_ours()

    def close(self) -> None:
        if self._is_ours():
            os.close(self._fd)
        self._inode = -1
