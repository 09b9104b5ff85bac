"""The supervisor's end of the warm process, `inside/warm.py`."""

import contextlib
import os
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from smrun.checks.probing import Outcome, Probe
from smrun.supervise.processes import signal_name, spawn

_PROGRAM = Path(__file__).parents[1] / "inside" / "warm.py"
# A host that still loads the image's layers lazily can take minutes over its first `import torch`.
_IMPORT_TIMEOUT_S = 600
_REPLY_MARGIN_S = 30


class Warm:
    """Starts importing torch at once, and is ready by the time the first probe is due."""

    def __init__(self, python: Path, env: Mapping[str, str], cwd: Path) -> None:
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        self._noise = os.memfd_create("noise")
        self._output, output = os.pipe()
        self._imported = False
        self._gone: Outcome | None = None
        self._lock = threading.Lock()
        fds = (theirs.fileno(), output)
        with theirs:
            self._process = spawn(
                [str(python), str(_PROGRAM), *map(str, fds)], env, cwd, self._noise, keep=fds
            )
        os.close(output)

    def _reply(self, timeout: float) -> bytes:
        self._socket.settimeout(timeout)
        if line := self._replies.readline():
            return line
        raise ConnectionResetError

    def probe(self, probes: Sequence[Probe]) -> list[Outcome]:
        with self._lock:
            try:
                if not self._gone and probes:
                    if not self._imported:
                        self._imported = bool(self._reply(_IMPORT_TIMEOUT_S))
                    self._socket.sendall(msgspec.json.encode({"probes": probes}) + b"\n")
                    reply = self._reply(max(probe.timeout for probe in probes) + _REPLY_MARGIN_S)
                    return msgspec.json.decode(reply, type=list[Outcome])
            except TimeoutError:
                self._gone = Outcome(timed_out=True)
            except OSError:
                self._gone = self._death()
            return [self._gone or Outcome() for _ in probes]

    def _death(self) -> Outcome:
        code = self._process.wait(_REPLY_MARGIN_S)
        output = os.pread(self._noise, 1 << 16, 0).decode(errors="replace")
        name = signal_name(-code) if code < 0 else None
        how = f"{output}\nThe interpreter {f'was killed by {name}' if name else f'exited with code {code}'}"
        torch_error = "" if self._imported else f"{how} while importing torch".strip()
        return Outcome(error="" if name else how.strip(), signal=name, torch_error=torch_error, output=output)

    @property
    def alive(self) -> bool:
        return not self._gone and self._process.poll() is None

    def launch(
        self, module: str, argv: Sequence[str], env: Mapping[str, str]
    ) -> tuple[subprocess.Popen[bytes], int]:
        """Runs a launcher's own `__main__` there, and hands over the process and its output."""
        import json  # Unlike msgspec, it carries the surrogates that stand for undecodable bytes.

        self._socket.settimeout(_IMPORT_TIMEOUT_S)
        # If the process has died, its exit code will tell.
        with contextlib.suppress(OSError):
            self._socket.sendall(
                json.dumps({"module": module, "argv": argv, "env": dict(env)}).encode() + b"\n"
            )
        self._hang_up()
        return self._process, self._output

    def _hang_up(self) -> None:
        self._gone = Outcome()
        self._replies.close()
        self._socket.close()
        os.close(self._noise)

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_REPLY_MARGIN_S)
        self._hang_up()
        os.close(self._output)
