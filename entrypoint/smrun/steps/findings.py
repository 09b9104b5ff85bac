"""Runs `smrun check`'s rules in a child, so that they cost process 1 no memory and have a deadline."""

import pickle
import subprocess
import sys

from smrun.base import log
from smrun.base.records import Finding
from smrun.script.setting import Setting

_TIMEOUT_S = 20


def find_in_child(setting: Setting) -> list[Finding]:
    command = [sys.executable, *(["-I"] if sys.flags.isolated else ["-P"]), "-m", __name__]
    try:
        done = subprocess.run(
            command, input=pickle.dumps(setting), capture_output=True, timeout=_TIMEOUT_S, check=True
        )
        findings: list[Finding] = pickle.loads(done.stdout)
    except (OSError, subprocess.SubprocessError, pickle.UnpicklingError, EOFError) as error:
        log.debug(f"the script was not checked: {error!r}")
        return []
    return findings


if __name__ == "__main__":
    from smrun.script.findings import find_mistakes

    pickle.dump(find_mistakes(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
