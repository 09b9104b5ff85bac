"""The rules that choose the launcher."""

from smrun.launch.choose import RULES


def table() -> str:
    rows = ["| | When | Launcher |", "|---|---|---|"]
    for number, rule in enumerate(RULES, 1):
        when, _, launcher = " ".join(rule.__doc__.split()).partition(" -> ")
        rows.append(f"| {number} | {when} | {launcher} |")
    return "\n".join(rows)
