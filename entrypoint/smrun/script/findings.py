"""Applies every rule to a script."""

from smrun.base.records import Finding
from smrun.script.setting import Setting
from smrun.script.sources import Sources

__all__ = ["Setting", "find_mistakes"]


def find_mistakes(setting: Setting) -> list[Finding]:
    sources = Sources(setting.code_dir, setting.program)
    source = sources.load(sources.entry)
    if source.error is None or not setting.program.endswith(".py"):
        return []
    return [Finding("syntax", "fail", source.file, source.error.lineno or 1, source.error.msg, "Correct it")]
