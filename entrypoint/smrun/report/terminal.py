"""Records rendered for people, and as JSON."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from smrun.base.records import Check, Finding
from smrun.base.secrets import mask, mask_data

_COLOURS = {"pass": "green", "warn": "yellow", "fail": "bold red", "skip": "dim"}


def print_json(data: Any, *, masked: bool) -> None:
    plain = msgspec.to_builtins(data, enc_hook=str)
    print(json.dumps(mask_data(plain) if masked else plain, indent=2))


@contextmanager
def progress(text: str) -> Iterator[None]:
    """A spinner while the block runs, when stderr is a terminal. It leaves nothing behind."""
    if not sys.stderr.isatty():
        yield
        return

    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    # Left to itself, rich would send what the block prints to stderr, a command's JSON included.
    with Live(
        Spinner("dots", Text(mask(text))),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=8,
    ):
        yield


def _joined(*parts: str) -> str:
    return " ".join(part if part.endswith((".", "?")) else part + "." for part in parts if part)


def check_text(check: Check) -> str:
    if check.status in ("pass", "skip"):
        return check.seen
    return _joined(
        check.seen, check.expected and f"Expected: {check.expected}", check.fix and f"Fix: {check.fix}"
    )


def finding_text(finding: Finding) -> str:
    return _joined(finding.message, finding.fix and f"Fix: {finding.fix}")


def print_records(records: Sequence[Check | Finding]) -> None:
    """A table on a terminal, and one plain line a record anywhere else."""
    rows = [
        (record.status, record.name, mask(check_text(record)))
        if isinstance(record, Check)
        else (record.status, f"{record.file}:{record.line}", mask(f"{finding_text(record)} [{record.rule}]"))
        for record in records
    ]
    if not sys.stdout.isatty():
        width = max((len(subject) for _, subject, _ in rows), default=0)
        for status, subject, text in rows:
            print(f"{status}  {subject:{width}}  {text}")
        return

    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=False, pad_edge=False)
    for no_wrap in (True, True, False):
        table.add_column(no_wrap=no_wrap, overflow="fold")
    for status, subject, text in rows:
        table.add_row(Text(status, _COLOURS[status]), Text(subject, "bold"), Text(text))
    Console().print(table)
