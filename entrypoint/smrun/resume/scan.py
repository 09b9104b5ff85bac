"""Finds the checkpoints in a folder."""

from pathlib import Path

from smrun.resume.model import Checkpoint

__all__ = ["Checkpoint", "scan"]


def scan(folder: Path) -> list[Checkpoint]:
    found = []
    for path in folder.rglob("checkpoint-*"):
        if path.is_dir() and (step := path.name.removeprefix("checkpoint-")).isdecimal():
            complete = (path / "trainer_state.json").is_file()
            found.append(
                Checkpoint(
                    path=str(path.relative_to(folder)),
                    kind="trainer",
                    step=int(step),
                    mtime=path.stat().st_mtime,
                    complete=complete,
                    problem="" if complete else "trainer_state.json is missing",
                )
            )
    return found
