"""Fills the docs' reference tables from the code. With --check, only says which pages are stale."""

import re
import runpy
import sys
from pathlib import Path

TOOLS = Path(__file__).parent
BLOCK = re.compile(r"(<!-- generated:(\w+) -->\n).*?(<!-- /generated -->)", re.DOTALL)


def filled(block: re.Match[str]) -> str:
    table = runpy.run_path(str(TOOLS / "doctables" / f"{block[2]}.py"))["table"]()
    return f"{block[1]}{table.strip()}\n{block[3]}"


def main() -> int:
    stale = {}
    for page in sorted((TOOLS.parent / "docs").glob("*.md")):
        text = page.read_text()
        if (current := BLOCK.sub(filled, text)) != text:
            stale[page] = current
    if "--check" in sys.argv:
        for page in stale:
            print(f"docs/{page.name} is stale: run `make docs`")
        return 1 if stale else 0
    for page, current in stale.items():
        page.write_text(current)
    return 0


if __name__ == "__main__":
    sys.exit(main())
