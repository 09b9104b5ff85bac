"""Settings that need a package which the job lacks, and would fail only after the model's download."""

import re
from collections.abc import Iterator

from msgspec import Struct

from smrun.job.hyperparameters import is_on
from smrun.script import usage
from smrun.script.model import Place
from smrun.script.rules.case import Case, Mistake, Mistakes, severity
from smrun.script.usage import IN, LIGHTNING, TRAINING_ARGUMENTS
from smrun.script.walk.values import Context, constant, constants


class Need(Struct, frozen=True):
    """A keyword of a call, the values that need a package, and that package; `{}` stands for the value."""

    calls: str
    keyword: str
    values: str
    package: str
    position: int | None = None


_QUANTIZED = rf"transformers{IN}BitsAndBytesConfig|trl{IN}ModelConfig"
_REPORTERS = "wandb|comet_ml|neptune|trackio|codecarbon|clearml|dagshub|dvclive|swanlab"
_SCIKIT_METRICS = "accuracy|f1|precision|recall|glue|super_glue|matthews_correlation|roc_auc|mse|mae"
NEEDS = (
    Need(TRAINING_ARGUMENTS, "report_to", _REPORTERS, "{}"),
    Need(TRAINING_ARGUMENTS, "report_to", "tensorboard", "tensorboard tensorboardx"),
    Need(TRAINING_ARGUMENTS, "report_to", "mlflow", "mlflow mlflow-skinny"),
    Need(
        TRAINING_ARGUMENTS,
        "optim",
        r"paged_\w+|(?!adamw_torch|galore)\w+_(8bit|32bit|bnb)|ademamix",
        "bitsandbytes",
    ),
    Need(TRAINING_ARGUMENTS, "optim", r"adamw_torch_\dbit", "torchao"),
    Need(TRAINING_ARGUMENTS, "optim", r"galore_\w+", "galore-torch"),
    Need(TRAINING_ARGUMENTS, "optim", r"apollo_\w+", "apollo-torch"),
    Need(TRAINING_ARGUMENTS, "optim", r"(ada)?lomo", "lomo-optim"),
    Need(TRAINING_ARGUMENTS, "optim", r"schedule_free_\w+", "schedulefree"),
    Need(TRAINING_ARGUMENTS, "optim", "grokadamw", "grokadamw"),
    Need(TRAINING_ARGUMENTS, "optim", "stable_adamw", "torch-optimi"),
    Need(TRAINING_ARGUMENTS, "deepspeed", r".+\.json", "deepspeed"),
    Need(TRAINING_ARGUMENTS, "use_liger_kernel", "True", "liger-kernel"),
    Need(TRAINING_ARGUMENTS, "use_vllm", "True", "vllm"),
    Need(_QUANTIZED, "load_in_4bit", "True", "bitsandbytes"),
    Need(_QUANTIZED, "load_in_8bit", "True", "bitsandbytes"),
    Need(rf"{LIGHTNING}(?:Trainer|Fabric)", "strategy", r"deepspeed\w*", "deepspeed"),
    Need(r"evaluate\.load", "path", _SCIKIT_METRICS, "scikit-learn", 0),
    Need(r"evaluate\.load", "path", "rouge", "rouge-score", 0),
    Need(r"evaluate\.load", "path", "wer|cer", "jiwer", 0),
    Need(r"evaluate\.load", "path", "seqeval|sacrebleu", "{}", 0),
)
_BY_CALL = {
    rf"{LIGHTNING}LightningCLI": "jsonargparse",
    rf"{LIGHTNING}DeepSpeedStrategy|accelerate{IN}DeepSpeedPlugin": "deepspeed",
    rf"{LIGHTNING}WandbLogger": "wandb",
}


def _needs(case: Case) -> Iterator[tuple[str, str, Place, Context]]:
    """What needs which package. Of several packages, separated by spaces, any will do."""
    for need in NEEDS:
        for call in case.trace.calls_to(need.calls):
            entry = call.entry(need.keyword)
            for value in constants(call.get(need.keyword, need.position)):
                if re.fullmatch(need.values, str(value)) and (entry is None or entry.context.expected):
                    what = f"{need.keyword}={value!r}" if entry else f"{call.path}({value!r})"
                    yield what, need.package.format(value), call.place_of(need.keyword), call.context
    for pattern, package in _BY_CALL.items():
        for call in case.trace.calls_to(pattern):
            yield call.path.rpartition(".")[2], package, call.place, call.context
    configured = case.configured("distributed_type")
    if configured and configured[0] == "deepspeed":
        yield "distributed_type: DEEPSPEED", "deepspeed", configured[1], Context()
    # Without flash-attn, transformers takes the same kernels from the Hub.
    hub = "" if is_on(case.setting.environ.get("HF_HUB_OFFLINE")) else "kernels "
    for call, entry in usage.attention_choices(case.trace):
        name = str(constant(entry.value))
        if name.startswith("flash_attention_"):
            package = "flash-attn" if name.endswith("2") else f"flash-attn-{name[-1]}"
            yield f"attn_implementation={name!r}", hub + package, entry.place, call.context
        elif "/" in name:
            yield f"attn_implementation={name!r}", "kernels", entry.place, call.context


def missing_package(case: Case) -> Mistakes:
    provided = case.provided
    if provided is None:
        return
    for what, packages, place, context in _needs(case):
        names = packages.replace("_", "-").split()
        if context.expected and not any(map(provided.has, names)):
            yield Mistake(
                place,
                f"{what} needs {' or '.join(names)}, which neither the stack nor requirements.txt provides",
                f"Add {names[0]} to requirements.txt, or do without the setting",
                "warn" if provided.coming else severity(context),
            )
