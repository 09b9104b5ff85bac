"""Makes this process a supervised rank."""

from __future__ import annotations

import contextlib
import faulthandler
import io
import os
import sys
from types import ModuleType

from _smrun_hook import imports, keeper, roles, variables
from _smrun_hook.channel import Channel
from _smrun_hook.endings import Endings
from _smrun_hook.watcher import STACK_SIGNAL, Watcher

_channels: dict[int, Channel] = {}


def _own_output() -> list[int]:
    """Pipes of its own keep a rank's lines from mixing with another's, and from mpirun's detour."""
    readers = []
    for stream in (1, 2):
        reader, writer = os.pipe()
        os.dup2(writer, stream)
        os.close(writer)
        readers.append(reader)
    return readers


def _whole_lines() -> None:
    """Unbuffered, `print` writes a line and its end apart, and ranks that share a pipe split each other's."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)


def _default_device(cuda: ModuleType) -> None:
    def select() -> None:
        # torch makes a failed deferred call fatal.
        with contextlib.suppress(Exception):
            if os.environ.get("CUDA_VISIBLE_DEVICES") == _VISIBLE and cuda.device_count() > _LOCAL_RANK:
                cuda.set_device(_LOCAL_RANK)

    cuda._lazy_call(select)


_VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES")
_LOCAL_RANK = variables.number("LOCAL_RANK") or 0


def register(role: str, *, kept: bool) -> None:
    if role == "direct":
        variables.add_mpi_names()
        if _LOCAL_RANK:
            imports.after("torch.cuda", _default_device)
    channel, launcher = Channel(), os.getppid()
    if kept:
        keeper.fork(channel)
    pid = os.getpid()
    _channels[pid] = channel
    dump = os.memfd_create("smrun-dump")
    readers = _own_output() if role == "direct" else []
    channel.send(
        "hello",
        fds=[dump, *readers],
        wait=True,
        role=role,
        pid=pid,
        keeper=os.getppid() if kept else None,
        launcher=launcher,
        script=roles.script(),
        **{name.lower(): variables.number(name) for name in variables.MPI_NAMES},
    )
    for reader in readers:
        os.close(reader)
    if role != "direct":
        _whole_lines()
    faulthandler.enable(dump)
    faulthandler.register(STACK_SIGNAL, dump)
    endings = Endings(channel)
    Watcher(channel, endings).start()

    def leave_child_alone() -> None:
        if _channels.pop(pid, None):
            channel.close()
            endings.uninstall()
            faulthandler.disable()

    os.register_at_fork(after_in_child=leave_child_alone)


def joined(rank: int, world_size: int) -> None:
    if os.getpid() not in _channels:
        register("joined", kept=False)
    _channels[os.getpid()].send("group", rank=rank, world_size=world_size)
