"""Whether torch, and the packages that the script uses, really import."""

import re

from smrun.base.records import Status
from smrun.base.text import listed
from smrun.checks.facts import Attempt, Installed, last_error
from smrun.checks.packages import CORE, providers
from smrun.checks.rules import Result, Rules, brief, broke, worst
from smrun.script.model import Import

RULES = Rules[Installed]()
_BAD_INSTALL = ("ImportError", "ModuleNotFoundError", "OSError", "SyntaxError")


def _repair(facts: Installed) -> str:
    if moved := sorted(facts.drift.keys() & facts.used):
        return f"Remove from requirements.txt what changed {listed(moved, 4)}, or pin releases that fit."
    return "Pin a release that fits the stack in requirements.txt, or rebuild the image."


@RULES.check("torch", "torch-build-mismatch", fails="The job needs torch, and it does not import.")
def torch(facts: Installed) -> Result:
    if not facts.needs_torch:
        return Result("skip", "the job does not use torch")
    if error := facts.build.outcome.torch_error:
        elsewhere = "Add it to requirements.txt, or set SMRUN_PYTHON to the interpreter that has it."
        return Result(
            "fail",
            f"torch does not import: {brief(last_error(error))}",
            f"a working torch in {facts.stack.python}",
            _repair(facts) if "torch" in facts.stack.packages else elsewhere,
        )
    build = facts.build.value
    return Result("pass", f"torch {build.version} imports") if build else broke(facts.build.trouble)


def _problem(facts: Installed, entry: Import, attempt: Attempt) -> tuple[Status, str] | None:
    where = "" if facts.whole_stack else f" ({entry.place.file}:{entry.place.line})"
    if attempt.kind:
        owners = providers(facts.stack, entry.module)
        # A stranger's package may raise for want of what only a rank has: its variables, its arguments.
        known = entry.module.partition(".")[0] in CORE or bool(owners & facts.locked.keys())
        doomed = entry.certain and (known or attempt.kind in _BAD_INSTALL)
        names = [f"{name} {facts.stack.versions[name]}" for name in owners]
        source = f" from {names[0]}" if len(names) == 1 else ""
        seen = f"{entry.module}{where} does not import{source}: {attempt.kind}: {brief(attempt.error)}"
        return "fail" if doomed else "warn", seen
    if attempt.absent and entry.certain:
        # The script may yet put it on its path. If not, it fails at once, and with a better traceback.
        removed = facts.whole_stack or attempt.absent in facts.locked
        return "fail" if removed else "warn", f"{attempt.absent}{where} is not installed"
    return None


def _crash(facts: Installed) -> Result:
    outcome = facts.imports.outcome
    begun = re.findall(r"^importing (\S+)$", outcome.output, re.MULTILINE)
    if not (begun and facts.imports.crashed):
        return broke(facts.imports.trouble)
    certain = any(entry.certain for entry in facts.tried if entry.module == begun[-1])
    seen = f"Importing {begun[-1]} kills Python with {outcome.signal}"
    return Result("fail" if certain else "warn", seen, "a build that fits this torch and CPU", _repair(facts))


@RULES.check(
    "imports",
    "version-skew",
    fails="A package that the script always imports is broken, or is locked and missing.",
    warns="The script may not reach that import, or it names something else that is not installed.",
)
def imports(facts: Installed) -> Result:
    if not facts.tried:
        return Result("skip", "the script has no import that needs trying")
    if facts.needs_torch and facts.build.outcome.torch_error:
        return Result("skip", "torch does not import")
    if facts.imports.value is None:
        return _crash(facts)
    attempts = list(zip(facts.tried, facts.imports.value.attempts, strict=True))
    problems = [problem for entry, attempt in attempts if (problem := _problem(facts, entry, attempt))]
    if not problems:
        fine = dict.fromkeys(
            entry.module.partition(".")[0] for entry, result in attempts if not result.absent
        )
        return Result("pass", f"imported {listed(fine, 12) or 'nothing'}")
    status = worst(status for status, _ in problems)
    texts = list(dict.fromkeys(text for _, text in sorted(problems, key=lambda found: found[0] != status)))
    more = f"; and {len(texts) - 2} more" if len(texts) > 2 else ""
    only_absent = not any(attempt.kind for _, attempt in attempts)
    fix = "Add a release that has it to requirements.txt, or change the import."
    return Result(status, "; ".join(texts[:2]) + more, "", fix if only_absent else _repair(facts))
