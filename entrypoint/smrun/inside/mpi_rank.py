"""What mpirun starts for each rank. It takes its own host's settings and becomes `python script args`.

The script's arguments come from that file too: mpirun would read a `:` or `-mca` among them as its own.
With `--daemon FILE`, this is what sshd runs for mpirun's connection, so that Open MPI has the job's PATH.
"""

import json
import os
import signal
import sys
from typing import Any

HOST_FILE = "SMRUN_MPI_HOST"
TORCH_NAMES = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
}


def read(path: str) -> Any:
    with open(path, encoding="ascii") as file:
        return json.load(file)


def main() -> None:
    # Python ignores these for itself, and a program that it becomes would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if sys.argv[1:2] == ["--daemon"]:
        env = {**read(sys.argv[2])["env"], HOST_FILE: sys.argv[2]}
        # mpirun writes this command for a remote shell. It holds nothing of the script's.
        os.execve("/bin/sh", ["sh", "-c", os.environ["SSH_ORIGINAL_COMMAND"]], env)
    host = read(os.environ.pop(HOST_FILE))
    # What mpirun's -x sets stands. The shell on the way has dropped names such as SM_HP_DRY-RUN.
    own = {name: value for name, value in host["env"].items() if name.startswith("SM_")}
    ranks = {ours: os.environ[theirs] for ours, theirs in TORCH_NAMES.items()}
    os.chdir(host["cwd"])
    env = {**host["env"], **os.environ, **own, **ranks, "PWD": host["cwd"], **host["rank_env"]}
    os.execvpe(host["argv"][0], host["argv"], env)


if __name__ == "__main__":
    main()
