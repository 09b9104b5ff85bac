"""Every self-check, in the order in which a job meets them."""

from smrun.checks.suite import ABOUT


def table() -> str:
    rows = [f"| `{about.name}` | {about.fails} | {about.warns} |" for about in ABOUT.values()]
    return "\n".join(["| Check | Fails when | Warns when |", "|---|---|---|", *rows])
