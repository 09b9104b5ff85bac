"""The few Docker commands that `--image` needs."""

import shutil
import subprocess
from pathlib import Path

from smrun.base.errors import JobError
from smrun.base.text import clip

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
