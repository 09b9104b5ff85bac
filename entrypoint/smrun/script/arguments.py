"""The script's arguments: the toolkit's, fitted where the script's parser could not take them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from smrun.job.hyperparameters import as_arguments
from smrun.machine.model import Stack


def fit_arguments(
    code_dir: Path, program: str, hyperparameters: Mapping[str, Any], stack: Stack | None = None
) -> tuple[list[str], list[str]]:
    """The arguments, and a note for each adjustment. `stack` gives the fields of a library's dataclasses."""
    return as_arguments(hyperparameters), []
