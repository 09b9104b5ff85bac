"""How the training libraries are used: the questions that the launcher's choice and the rules both ask."""

import re
import shlex
from collections.abc import Iterator
from typing import Literal

from smrun.script.model import Place
from smrun.script.walk.operators import role_of
from smrun.script.walk.trace import Trace
from smrun.script.walk.values import (
    Arguments,
    Call,
    Const,
    Instance,
    Items,
    Reach,
    Ref,
    Table,
    Value,
    constant,
    options,
    text_of,
)

# Patterns for `Trace.calls_to`, which allow for any of the modules that a name can be imported from.
IN = r"\.(?:\w+\.)*"
LIGHTNING = rf"(?:lightning|pytorch_lightning|lightning_fabric){IN}"
TRL_TRAINER = rf"trl{IN}\w+Trainer"
TRAINER = rf"(?:(?:transformers|sentence_transformers|setfit|optimum){IN}\w*Trainer|{TRL_TRAINER})"
TRAINING_ARGUMENTS = rf"(?:(?:transformers|sentence_transformers){IN}\w*TrainingArguments|trl{IN}\w+Config)"
ACCELERATOR = rf"accelerate{IN}(?:Accelerator|PartialState)"
DISTRIBUTED = rf"(?:torch\.distributed|deepspeed\.comm|smdistributed\.dataparallel){IN}"
INIT_GROUP = rf"{DISTRIBUTED}init_process_group"
FORMS_GROUP = rf"{INIT_GROUP}|{DISTRIBUTED}init_device_mesh|deepspeed{IN}(?:initialize|init_distributed)"
FROM_PRETRAINED = r".*\.from_pretrained"
_RUNS_COMMAND = r"os\.(?:system|popen|exec\w+|spawn\w+)|subprocess\.(?:run|call|check_call|check_output|Popen|get\w*output)"
_SPREADING = ("auto", "balanced", "balanced_low_0", "sequential")
_MOVES = r".*\.(?:to|cuda)|torch\.(?:cuda\.set_device|set_default_device|accelerator\.set_device_index)"


def made_by(value: Value | None) -> Call | None:
    if isinstance(value, Instance):
        return value.made
    return value.call if isinstance(value, Ref) and value.path.endswith("()") else None


def item(table: Value | None, key: str) -> Value | None:
    return table.entries[key].value if isinstance(table, Table) and key in table.entries else None


def reached(trace: Trace, pattern: str) -> list[Call]:
    """The calls that can run with the job's settings, the surest first."""
    calls = [call for call in trace.calls_to(pattern) if call.context.reach < Reach.OFF]
    return sorted(calls, key=lambda call: call.context.reach)


def _unconditional(call: Call, name: str) -> bool:
    """Under a test of the ranks or the GPUs, the script has thought about where it runs."""
    entry = call.entry(name)
    contexts = (call.context, entry.context) if entry else (call.context,)
    return all(one.expected and not one.guards & {"launcher", "hardware"} for one in contexts)


def commands(trace: Trace) -> Iterator[tuple[Call, str]]:
    """The shell text of each command that the script runs, with blanks where it is unknown."""
    for call in reached(trace, _RUNS_COMMAND):
        given = call.get("args", 1 if call.path.startswith("os.execv") else 0) or call.get("command")
        for command in options(given) if given else ():
            if isinstance(command, Items):
                words = [text_of(word) for word in command.items]
                yield call, words[0] if len(words) == 1 else shlex.join(words)
            else:
                yield call, text_of(command)


def spread_models(trace: Trace) -> Iterator[tuple[Call, str]]:
    """Where `device_map` puts one model on all the GPUs that a process sees."""
    for call in reached(trace, rf"{FROM_PRETRAINED}|transformers{IN}pipeline"):
        choices = options(call.get("device_map") or Const(None))
        if all(constant(choice) in _SPREADING for choice in choices) and _unconditional(call, "device_map"):
            yield call, constant(choices[0])


def spread_by_trl(trace: Trace) -> Iterator[Call]:
    for call in reached(trace, TRL_TRAINER):
        settings = made_by(call.get("args"))
        loading = settings.get("model_init_kwargs") if settings else None
        device_map = item(loading, "device_map")
        default = device_map is None and (
            loading is None or (isinstance(loading, Table) and not loading.open)
        )
        if isinstance(constant(call.get("model", 0)), str) and (
            default or constant(device_map) in _SPREADING
        ):
            yield call


def _gpu_index(device: Value | None, *, bare: bool) -> Literal["fixed", "rank", ""]:
    """`bare` says that a number alone means a GPU here."""
    if device is None:
        return ""
    kinds = set()
    for choice in options(device):
        made = made_by(choice)
        if made and made.path == "torch.device":
            index = made.get("index", 1)
            on_gpu = constant(made.get("type", 0)) == "cuda"
            kinds.add(_gpu_index(index if index and on_gpu else made.get("type", 0), bare=True))
        elif isinstance(choice, Table | Items):
            inner = choice.items if isinstance(choice, Items) else [item(choice, "")]
            kinds.add(_gpu_index(inner[0], bare=True) if len(inner) == 1 else "")
        elif text_of(choice) == "cuda:{rank}" or (bare and role_of(choice) == "rank"):
            kinds.add("rank")
        elif re.fullmatch(r"cuda:\d+", text_of(choice)) or (bare and re.fullmatch(r"\d+", text_of(choice))):
            kinds.add("fixed")
        elif text_of(choice) != "cpu":
            kinds.add("")
    if bare and role_of(device) == "rank":
        return "rank"
    return kinds.pop() if len(kinds) == 1 else ""


def gpu_choices(trace: Trace) -> Iterator[tuple[str, Place, Call]]:
    """Where a GPU is chosen by a `fixed` index or by the global `rank`."""
    moves = re.compile(_MOVES)
    for path, calls in trace.calls.items():
        for call in calls:
            named = [name for name in ("device", "device_map", "device_ids", "device_id") if call.entry(name)]
            for name in named or ([""] if moves.fullmatch(path) else []):
                if (
                    path.startswith(("builtins.", "argparse."))
                    or call.parsed
                    or call.context.reach == Reach.OFF
                ):
                    continue
                kind = _gpu_index(call.get(name, None if name else 0), bare=True)
                if kind == "rank" or (kind and _unconditional(call, name)):
                    yield kind, call.place_of(name), call
    visible = trace.exports.get("CUDA_VISIBLE_DEVICES")
    if visible and visible.context.reach < Reach.OFF and role_of(visible.value) == "rank":
        yield "rank", visible.place, Call("os.environ", Arguments(), visible.place, visible.context)


def pinned_gpu(trace: Trace) -> Place | None:
    """Where the script hides all GPUs but one."""
    visible = trace.exports.get("CUDA_VISIBLE_DEVICES")
    if visible and visible.context.expected and re.fullmatch(r"\d+", text_of(visible.value)):
        return Place(visible.place.file, visible.place.line, f"CUDA_VISIBLE_DEVICES={text_of(visible.value)}")
    return None


def lightning_devices(call: Call) -> int | None:
    """How many devices a Trainer or Fabric is held to."""
    devices = call.get("devices")
    if isinstance(devices, Items):
        return None if devices.open else len(devices.items)
    text = str(constant(devices)).strip()
    if re.fullmatch(r"\d+(, ?\d+)+,?|\d+,", text):
        return len(re.findall(r"\d+", text))
    return int(text) if text.isdecimal() else None
