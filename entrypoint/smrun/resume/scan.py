"""Finds the checkpoints in a folder. It only reads: to move or delete a file there is to delete it in S3."""

import contextlib
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from smrun.resume import files
from smrun.resume.layouts import Folder, is_share, is_step_folder, kind_of, problem_in
from smrun.resume.model import Checkpoint, Kind

__all__ = ["Checkpoint", "scan"]

# People keep data sets and caches beside their checkpoints, so the search is bounded; it goes level by level.
MOST_DEPTH = 8
MOST_VISITED = 200_000
# Of each kind, this many of the highest steps and of the latest writes are verified and returned.
MOST_OF_A_KIND = 16

_LOOSE = (".ckpt", ".pt", ".pth", ".pth.tar")
_STEPS = (
    re.compile(r"(?i)(?:step|iter(?:ation)?)s?[._=-]?(\d{1,12})"),
    re.compile(r"(?i)(?:checkpoint|ckpt|epoch)[._=-]?(\d{1,12})"),
    re.compile(r"(?i)(?:^|(?<!rank)(?<!shard)[_-])(\d{1,12})(?:\.[a-z.]{2,8})?$"),
)


def _step_in(name: str) -> int | None:
    return next((int(found[1]) for pattern in _STEPS if (found := pattern.search(name))), None)


def _found(root: Path, path: Path, kind: Kind, step: int | None) -> Checkpoint:
    """Not yet verified."""
    mtime = 0.0
    with contextlib.suppress(OSError):
        mtime = path.stat().st_mtime
    return Checkpoint(path=str(path.relative_to(root)), kind=kind, step=step, mtime=mtime, complete=False)


def _loose(root: Path, folder: Folder) -> Iterator[Checkpoint]:
    names = sorted(
        (name for name in folder.files if name.endswith(_LOOSE)), key=lambda name: _step_in(name) or 1e13
    )
    for name in names[-32 * MOST_OF_A_KIND :]:
        kind, step = files.saved_by(folder.path / name)
        if kind:
            yield _found(root, folder.path / name, kind, _step_in(name) if step is None else step)


def _walk(root: Path) -> Iterator[Checkpoint]:
    queue, visited = deque([(root, 0)]), 0
    while queue and visited < MOST_VISITED:
        path, depth = queue.popleft()
        folder = Folder(path)
        # Opening a folder or a file costs about as much as listing ten names.
        visited += 10 + folder.entries
        inner = folder.folders
        if kind := kind_of(folder):
            step = _step_in(folder.tag) if folder.tag else None
            yield _found(root, path, kind, step if step is not None or not depth else _step_in(path.name))
            inner = {
                name for name in inner if is_step_folder(name) and not name.startswith("global_step")
            } - {folder.tag}
        else:
            for checkpoint in _loose(root, folder):
                visited += 10
                yield checkpoint
        if depth < MOST_DEPTH:
            names = sorted(
                (name for name in inner if name[0] != "."), key=lambda name: (-(_step_in(name) or 0), name)
            )
            queue.extend((path / name, depth + 1) for name in names)


def _verified(root: Path, checkpoint: Checkpoint) -> Checkpoint:
    path = root / checkpoint.path
    if not path.is_dir():
        problem = files.problem_with(path)
        return replace(checkpoint, complete=not problem, problem=problem and f"the file {problem}")
    folder = Folder(path)
    problem = problem_in(folder, checkpoint.kind)
    return replace(
        checkpoint, complete=not problem, problem=problem, share=bool(problem) and is_share(folder)
    )


def scan(folder: Path) -> list[Checkpoint]:
    """Sorted by path. A folder that does not exist or cannot be read holds none."""
    found = list(_walk(folder))
    wanted: set[Checkpoint] = set()
    for kind in {each.kind for each in found}:
        alike = [each for each in found if each.kind == kind]
        wanted.update(sorted(alike, key=lambda each: (each.step or 0, each.path))[-MOST_OF_A_KIND:])
        wanted.update(sorted(alike, key=lambda each: (each.step is None, each.mtime))[-MOST_OF_A_KIND:])
    return [_verified(folder, each) for each in sorted(wanted, key=lambda each: each.path)]
