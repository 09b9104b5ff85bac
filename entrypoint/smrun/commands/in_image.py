"""Runs a command of smrun inside an image, on the user's files, so that it sees that image's stack."""

import argparse
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from smrun.base.errors import JobError
from smrun.base.text import clip
from smrun.job.read import base_dir

_DOCKER_TIMEOUT_S = 60


def docker(*args: str) -> str:
    if not shutil.which("docker"):
        raise JobError(
            "--image needs Docker, and there is no `docker` on PATH.", "Install it, or drop --image."
        )
    try:
        done = subprocess.run(["docker", *args], capture_output=True, text=True, timeout=_DOCKER_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise JobError(f"`docker {args[0]}` gave no answer within {_DOCKER_TIMEOUT_S} s.") from None
    if done.returncode:
        raise JobError(f"`docker {args[0]}` failed: {clip(done.stderr.strip(), 500)}")
    return done.stdout.strip()


def require_image(image: str) -> None:
    if not docker("images", "--quiet", "--", image):
        raise JobError(f"Docker has no image {image}.", "Build it with `make image`, or pull it first.")


def mount(source: Path, target: Path | str, *, readonly: bool = False) -> list[str]:
    """Docker reads the value as a line of CSV, so quotes keep a comma in a path."""
    fields = ["type=bind", f"source={source}", f"target={target}", *(["readonly"] if readonly else [])]
    return ["--mount", ",".join('"' + field.replace('"', '""') + '"' for field in fields)]


def _run(image: str, options: Sequence[str], words: Sequence[str]) -> int:
    require_image(image)
    passed = [
        word
        for name in os.environ
        if name.startswith("SMRUN_") and name != "SMRUN_PYTHON"
        for word in ("-e", name)
    ]
    terminal = ["--tty"] if os.isatty(1) and "--json" not in words else []
    command = ["docker", "run", "--rm", "--network=none", "--entrypoint=smrun", *terminal, *passed, *options]
    return subprocess.run([*command, image, *words]).returncode


def delegate(args: argparse.Namespace) -> int:
    """For `check` and `plan`. The user's folders are mounted read-only."""
    words = [args.name, *(["--json"] if args.json else [])]
    if args.name == "plan":
        words += ["--gpus", str(args.gpus)] if args.gpus is not None else []
        words += ["--", *args.rest] if args.rest else []
        return _run(args.image, mount(base_dir(os.environ), "/opt/ml", readonly=True), words)
    script = args.script.absolute()
    source = (args.source_dir or script.parent).absolute()
    if not script.is_file():
        raise JobError(f"{args.script} is not a file.")
    words += [str(script), "--source-dir", str(source), "--hosts", str(args.hosts)]
    words += ["--instance-type", args.instance_type] if args.instance_type else []
    words += [f"--channel={name}={folder}" for name, folder in args.channel]
    words += [f"--hyperparameter={name}={value}" for name, value in args.hyperparameter]
    return _run(args.image, mount(source, source, readonly=True), words)
