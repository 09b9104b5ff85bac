"""The facts about a script that the launcher is chosen from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from smrun.script.model import Script
from smrun.script.sources import entry_kind


def read_script(code_dir: Path, program: str, hyperparameters: Mapping[str, Any]) -> Script:
    return Script(kind=entry_kind(code_dir, program), complete=False)
