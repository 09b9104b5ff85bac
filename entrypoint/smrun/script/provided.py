"""What the job will have once its requirements are installed."""

import os
import re
from pathlib import Path

from msgspec import Struct

from smrun.base.errors import JobError
from smrun.machine.model import Stack
from smrun.machine.stack import canonical
from smrun.script.model import Place
from smrun.source.requirements_file import Entry, read_requirements
from smrun.source.satisfied import fits

# Packages whose module has another name.
PACKAGE_OF = {
    "PIL": "pillow",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "fitz": "pymupdf",
    "hydra": "hydra-core",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
# So many packages depend on these that any new one may bring them.
_OFTEN_BROUGHT = {
    "scikit-learn",
    "joblib",
    "nltk",
    "numba",
    "omegaconf",
    "opencv-python-headless",
    "timm",
    "toml",
}
# To fit an old pin on one of these, the installer moves the others.
_MOVE_TOGETHER = (
    {"transformers", "trl", "peft", "accelerate", "huggingface-hub", "tokenizers"},
    {"torch", "torchvision", "torchaudio", "triton"},
    {"lightning", "pytorch-lightning"},
)


def _alike(one: str, other: str) -> bool:
    """A package's name is seldom far from its module's: python-dotenv, opencv-python, scikit-optimize."""
    first, second = (re.sub(r"^python-|-", "", name) for name in (one, other))
    return first in second or second in first or one.partition("-")[0] == other.partition("-")[0]


class Provided(Struct, frozen=True, kw_only=True):
    stack: Stack
    # Required, and not yet installed.
    coming: tuple[str, ...] = ()
    # Required at another version than the installed one, with where.
    moved: tuple[Place, ...] = ()
    # The top-level modules whose installed source says nothing of what the job will have.
    changing: frozenset[str] = frozenset()
    # Something is installed whose name cannot be told.
    anything: bool = False
    problem: str = ""

    def has(self, package: str) -> bool:
        """False only when nothing says that the job will have it."""
        package = canonical(package)
        return (
            self.anything
            or package in self.stack.packages
            or any(_alike(package, name) for name in self.coming)
            or (bool(self.coming) and package in _OFTEN_BROUGHT)
        )


def _place(entry: Entry, code_dir: Path) -> Place:
    return Place(os.path.relpath(entry.file, code_dir), entry.line, entry.text)


def read_provided(code_dir: Path, requirements: str | None, stack: Stack, *, installs: bool) -> Provided:
    if requirements is None or not os.path.isfile(code_dir / requirements):
        return Provided(stack=stack, anything=installs)
    try:
        file = read_requirements(code_dir / requirements)
        entries = [entry for entry in file.entries if entry.applies(stack.markers)]
    except JobError as error:
        return Provided(stack=stack, anything=True, problem=str(error))
    installed = [entry for entry in entries if entry.name in stack.packages]
    moved = [
        entry
        for entry in installed
        if entry.location or not fits(stack.packages[entry.name].version, entry.specifier)
    ]
    names = {entry.name for entry in moved}
    held = {entry.name for entry in installed if "==" in str(entry.specifier)} - names
    names |= {name for group in _MOVE_TOGETHER if group & names for name in group} - held
    return Provided(
        stack=stack,
        coming=tuple(entry.name for entry in entries if entry.name and entry.name not in stack.packages),
        moved=tuple(_place(entry, code_dir) for entry in moved),
        changing=frozenset(
            module for name in names & stack.packages.keys() for module in stack.packages[name].modules
        ),
        anything=installs
        or bool(file.values("requirement"))
        or any(not entry.name or entry.extras for entry in entries if entry.name not in stack.packages),
    )
