"""Copies the source folder for a rehearsal, as the SDK packs it for a job."""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from smrun.base import log
from smrun.base.errors import JobError
from smrun.base.text import GIB, size

MOST_BYTES, MOST_FILES = GIB, 20_000
_NEVER = {".git", "__pycache__", "node_modules"}
# Marks a rehearsal's own folder, which a later one does not take for source.
MARKER = ".smrun-run"


def _files(source: Path, beside: Collection[Path]) -> list[Path] | None:
    """None when there is too much."""
    found: list[Path] = []
    total = 0
    for parent, folders, names in os.walk(source, followlinks=True):
        here = Path(parent)
        folders[:] = [
            name
            for name in folders
            if name not in _NEVER
            and (real := (here / name).resolve()) not in beside
            and not here.resolve().is_relative_to(real)
            and not any(os.path.exists(real / mark) for mark in ("pyvenv.cfg", MARKER))
        ]
        for path in (here / name for name in names if os.path.isfile(here / name)):
            found.append(path)
            total += path.stat().st_size
            if total > MOST_BYTES or len(found) > MOST_FILES:
                return None
    return found


def snapshot(source: Path, target: Path, beside: Collection[Path], *, named: bool) -> None:
    """`beside` are folders to leave out. `named` says that the user chose `source`, and it is not a guess."""
    files = _files(source, {path.resolve() for path in beside})
    if files is None:
        problem = f"{source} holds more than {size(MOST_BYTES)} or {MOST_FILES:,} files"
        if named:
            raise JobError(f"{problem}.", "Give --source-dir only the code, and pass data with --channel.")
        log.warn(
            f"{problem}, so only the code and settings beside the script are used; --source-dir names another"
        )
        kinds = (".py", ".sh", ".txt", ".yaml", ".yml")
        files = [path for path in source.iterdir() if path.suffix in kinds and path.is_file()]
    for path in files:
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copy(path, copy)
        except OSError as error:
            log.warn(f"{path} is left out: {error.strerror}")
