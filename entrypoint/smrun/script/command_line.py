"""What a script's parser makes of each hyperparameter: it takes it, needs it in another form, or stops."""

import ast
import re
from typing import Any

from msgspec import Struct

from smrun.job.hyperparameters import as_argument, flag
from smrun.script.library.signatures import Library
from smrun.script.walk import options
from smrun.script.walk.parsers import library_classes
from smrun.script.walk.trace import Option, Parse, Trace
from smrun.script.walk.values import Const, Reach, Unknown, path_of

# argparse takes anything else that starts with a dash for an option.
_VALUE = re.compile(r"[^-].*|-|-\d+|-\d*\.\d+|.* .*|", re.DOTALL)


class Known(Struct, frozen=True):
    """A parser's options, with those that come from a library's dataclasses."""

    options: list[Option]
    whole: bool
    abbreviations: bool

    def matching(self, key: str) -> list[Option]:
        return options.matching(self.options, key, abbreviations=self.abbreviations and self.whole)

    @property
    def has_positionals(self) -> bool:
        return any(not option.flags[0].startswith("-") for option in self.options)


def known_options(parse: Parse, library: Library | None) -> Known:
    parser = parse.parser
    found, whole = list(parser.options), not parser.open
    own = {option.dest for option in found}
    for base in (base for cls in parser.dataclasses for base in library_classes(cls)):
        fields = library.fields(path_of(base)) if library and path_of(base) else None
        whole &= fields is not None
        for name, field in (fields or {}).items():
            if name not in own and "init=False" not in field.default:
                on = field.default == "True" or "default=True" in field.default
                default = Const(on) if field.default else None
                found += options.from_field(name, field.annotation, default, parse.place)
                aliases = re.search(r"'aliases': (\[.*?\]|'.*?')", field.default)
                for alias in re.findall(r"'(.*?)'", aliases[1]) if aliases else ():
                    found.append(
                        Option(flags=(alias,), dest=name, place=parse.place, type="?", default=Unknown())
                    )
    return Known(found, whole, parser.abbreviations)


def command_line_parses(trace: Trace) -> list[Parse]:
    return [
        parse
        for parse in trace.parses
        if parse.command_line and parse.context.reach <= Reach.CALLBACK and not parse.context.defended
    ]


def problem(option: Option, word: str) -> str:
    """Why argparse would reject one word as this option's value; empty when it may take it."""
    if option.type == options.WORD_BOOL:
        return "" if options.as_bool(word) is not None else "true or false"
    convert = options.CONVERTERS.get(option.type)
    try:
        if convert and option.choices and convert(word) not in option.choices:
            return "one of " + ", ".join(map(str, option.choices))
        if convert:
            convert(word)
    except ValueError:
        return "a whole number" if convert is int else "a number"
    return ""


def _evaluates(trace: Trace, option: Option) -> bool:
    """The script turns the list's text back into a list by itself."""
    trees = (source.tree for source in trace.sources.read.values() if source.tree)
    return any(
        isinstance(node, ast.Call)
        and ast.unparse(node.func).endswith(("eval", "loads"))
        and f".{option.dest}" in ast.unparse(node)
        for tree in trees
        for node in ast.walk(tree)
    )


def _spread(trace: Trace, option: Option, value: Any) -> list[str] | None:
    """The words for an option with `nargs`; None when one word will do."""
    text = as_argument(value)
    if isinstance(value, str) and re.fullmatch(r"\[.*\]", text):
        # The generic Estimator sends a list as Python prints it.
        try:
            value = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return None
    if isinstance(value, list):
        if option.type == "?" or (not problem(option, text) and _evaluates(trace, option)):
            return None
        return [as_argument(item) for item in value]
    too_few = isinstance(option.nargs, int) and option.nargs > 1
    return text.split() if (too_few or problem(option, text)) and len(text.split()) > 1 else None


def fitted(trace: Trace, parse: Parse, known: Known, key: str, value: Any) -> list[str] | None:
    """The arguments for a hyperparameter, when the parser could not take the toolkit's."""
    matches = known.matching(key)
    if len(matches) != 1:
        return None
    option, word = matches[0], flag(key)
    if option.action in options.SWITCHES:
        on = options.switch_is_on(value)
        if on is None or not parse.strict or known.has_positionals:
            return None
        if option.action == "negatable" and not on:
            name = next(one for one in option.flags if one.startswith(word))[2:]
            opposite = f"--no-{name}" if f"--no-{name}" in option.flags else f"--{name.removeprefix('no-')}"
            return [opposite]
        return [word] if on else []
    if option.action not in ("store", "append", "extend"):
        return None
    if options.takes_many(option) and (words := _spread(trace, option, value)) is not None:
        if all(_VALUE.fullmatch(one) for one in words):
            return [word, *words] if words or option.nargs == "*" else []
        return None
    text = as_argument(value)
    return None if _VALUE.fullmatch(text) else [f"{word}={text}"]
