"""Text as people save it, and small helpers for messages."""

import codecs
from collections.abc import Iterable
from pathlib import Path

from smrun.base.errors import JobError

MIB = 1 << 20
GIB = 1 << 30


def decode(data: bytes) -> str:
    """UTF-8 with or without a BOM, or the UTF-16 that PowerShell writes, with Unix line ends."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace").replace("\r\n", "\n")


def read_text(path: Path, limit: int = 4 * MIB) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise JobError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > limit:
        raise JobError(f"{path} is larger than the limit of {size(limit)}.")
    return decode(data)


def size(count: float) -> str:
    for unit, scale in (("GiB", GIB), ("MiB", MIB), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{count / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{count:.0f} bytes"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}{'es' if noun.endswith('s') else 's'}"


def listed(items: Iterable[object], most: int = 8) -> str:
    names = [str(item) for item in items]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: max(limit - 3, 0)] + "..."


def nearest(word: str, choices: Iterable[str], most: int = 3) -> list[str]:
    """The choices that `word` is most likely a misspelling of, whatever its letter case."""
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    return [by_lower[match] for match in difflib.get_close_matches(word.lower(), by_lower, n=most)]
