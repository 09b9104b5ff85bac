"""This host's ranks, as their hooks report them."""

import contextlib
import os
import secrets
import signal
import socket
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from smrun.supervise import rank_messages as messages
from smrun.supervise.rank_messages import Exit, Group, Hello, Leaving, Record, Sample, Watching
from smrun.supervise.relay import Relay, Stream

_DUMP_BYTES = 32 << 10


@dataclass(eq=False)
class Rank:
    hello: Hello
    number: int
    started_at: float
    dump: int
    streams: list[Stream]
    connections: list[socket.socket] = field(default_factory=list)
    # The size of its process group, once it has formed one.
    group_size: int | None = None
    watching: Watching | None = None
    sample: Sample = field(default_factory=Sample)
    sampled_at: float = 0
    # When its stack or its count of collectives last changed.
    moved_at: float = 0
    record: Record | None = None
    leaving: Leaving | None = None
    left_at: float | None = None
    ended_at: float | None = None
    # The exit code, or minus the signal. For a rank that has no keeper and is not our child it stays None.
    code: int | None = None

    @property
    def pid(self) -> int:
        return self.hello.pid

    @property
    def direct(self) -> bool:
        return self.hello.role == "direct"

    @property
    def alive(self) -> bool:
        return self.ended_at is None

    def dumped(self) -> str:
        """What faulthandler has written."""
        return os.pread(self.dump, _DUMP_BYTES, 0).decode(errors="replace") if self.dump >= 0 else ""

    def forget_dump(self) -> None:
        os.ftruncate(self.dump, 0)
        os.lseek(self.dump, 0, os.SEEK_SET)

    def end(self, code: int | None) -> None:
        if self.alive:
            self.ended_at, self.code = time.monotonic(), code


class Ranks:
    """Listens on an abstract socket, which needs no disk and vanishes with us."""

    def __init__(self, relay: Relay, default_number: int, on_hello: Callable[[Rank], None]) -> None:
        self.address = f"smrun-{secrets.token_hex(12)}"
        self.all: list[Rank] = []
        self._relay, self._default_number, self._on_hello = relay, default_number, on_hello
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind("\0" + self.address)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._connections: dict[socket.socket, Rank | None] = {}

    @property
    def fds(self) -> list[int]:
        return [each.fileno() for each in (self._listener, *self._connections)]

    def receive(self, ready: set[int] | None = None) -> bool:
        """Takes what has come, on all connections or the ready ones. Says whether it is more than samples."""
        if ready is None or self._listener.fileno() in ready:
            self._accept()
            ready = None
        news = False
        for connection in list(self._connections):
            if ready is None or connection.fileno() in ready:
                with contextlib.suppress(BlockingIOError):
                    while connection in self._connections:
                        news |= self._receive_one(connection)
        return news

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection = self._listener.accept()[0]
                _, user, _ = struct.unpack(
                    "3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                )
                # An abstract socket has no permissions. Root's scripts may well change their user.
                if os.getuid() in (0, user):
                    connection.setblocking(False)
                    self._connections[connection] = None
                else:
                    connection.close()

    def _receive_one(self, connection: socket.socket) -> bool:
        try:
            data, fds, _, _ = socket.recv_fds(connection, messages.MAX_BYTES, 3)
        except ConnectionError:
            data, fds = b"", []
        rank, message, now = self._connections[connection], messages.parse(data), time.monotonic()
        if not data:
            self._hung_up(connection, rank)
        elif isinstance(message, Hello) and fds:
            self._greet(connection, message, fds)
        elif rank is None or message is None:
            return False
        elif isinstance(message, Sample):
            counted = None not in (message.progress, rank.sample.progress)
            if message.stack != rank.sample.stack or (counted and message.progress != rank.sample.progress):
                rank.moved_at = now
            rank.sample, rank.sampled_at = message, now
            return False
        elif isinstance(message, Watching):
            rank.watching = message
        elif isinstance(message, Group):
            rank.group_size = message.world_size
            # A group of one says nothing of the host's place in the job.
            rank.number = message.rank if message.world_size > 1 else rank.number
        elif isinstance(message, Record):
            rank.record = rank.record if rank.record and rank.record.certain else message
        elif isinstance(message, Leaving):
            rank.leaving, rank.left_at = message, now
        elif isinstance(message, Exit):
            rank.end(message.code)
        return True

    def _greet(self, connection: socket.socket, hello: Hello, fds: list[int]) -> None:
        for fd in fds:
            os.set_inheritable(fd, False)
        # A rank that has exec'd another Python is the same rank.
        rank = next((known for known in self.all if known.pid == hello.pid and known.alive), None)
        if rank:
            os.close(rank.dump)
            rank.dump = fds[0]
        else:
            now = time.monotonic()
            number = self._default_number if hello.rank is None else hello.rank
            streams = [self._relay.add(fd) for fd in fds[1:]]
            rank = Rank(hello, number, now, fds[0], streams, sampled_at=now, moved_at=now)
            self.all.append(rank)
            self._on_hello(rank)
        rank.connections.append(connection)
        self._connections[connection] = rank

    def _hung_up(self, connection: socket.socket, rank: Rank | None) -> None:
        del self._connections[connection]
        connection.close()
        if rank is None:
            return
        first = connection is rank.connections[0]
        if rank.hello.keeper and first:
            # The keeper has died without a word, and that kills its rank.
            rank.end(-signal.SIGKILL)
        elif rank.hello.role == "joined":
            rank.end(None)

    def release(self, rank: Rank) -> None:
        """Lets the keeper of a rank that has ended tell its launcher."""
        for connection in rank.connections:
            self._connections.pop(connection, None)
            connection.close()

    def forget(self, rank: Rank) -> None:
        """A wrapper may run thousands of ranks, one after another."""
        self.release(rank)
        os.close(rank.dump)
        rank.dump = -1
        self.all.remove(rank)

    def close(self) -> None:
        for rank in list(self.all):
            self.forget(rank)
        for each in (self._listener, *self._connections):
            each.close()
