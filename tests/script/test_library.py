"""The reader of installed source, against what importing the same libraries shows."""

import importlib
import inspect

import pytest

from smrun.script.library.modules import Modules
from smrun.script.library.renamed import RENAMED
from smrun.script.library.signatures import Library, Missing
from support.scripts import real_stack

MODULES = (
    *("torch.distributed", "torch.nn", "torch.optim", "torch.utils.data", "torchvision.models", "PIL.Image"),
    *("accelerate", "datasets", "huggingface_hub", "lightning.pytorch", "peft", "trl", "transformers"),
)


@pytest.fixture(scope="module")
def library():
    return Library(Modules(real_stack().sys_path))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODULES)
def test_nothing_that_exists_is_called_missing(library, name):
    module, wrong = importlib.import_module(name), []
    lazy = getattr(module, "_class_to_module", {})
    for member in (member for member in dir(module) if not member.startswith("_")):
        path = f"{name}.{member}"
        if isinstance(library.follow(path), Missing):
            wrong += [path] if hasattr(module, member) else []
        # Importing every model would take minutes.
        elif not lazy.get(member, "").startswith("models.") and (keywords := library.keywords(path)):
            # Once imported, a submodule hides the function that has its name.
            real = getattr(module, member)
            parameters = () if inspect.ismodule(real) else inspect.signature(real).parameters.values()
            named = (one for one in parameters if one.kind in (one.KEYWORD_ONLY, one.POSITIONAL_OR_KEYWORD))
            wrong += [f"{path}({one.name})" for one in named if not keywords.accepts(one.name)]
    # transformers exports this one by accident, with all else that `dir` finds in its placeholder modules.
    assert set(wrong) <= {"transformers.DummyObject"}


def test_the_advice_names_keywords_that_exist(library):
    takers = ("transformers.TrainingArguments", "transformers.Trainer")
    known = {name for path in takers for name in library.keywords(path).names}
    advised = {
        fix.split()[3].strip(",") for fix in RENAMED["transformers"].values() if fix.startswith("Rename")
    }
    assert advised
    assert advised <= known
    assert "train_sampling_strategy" in known
