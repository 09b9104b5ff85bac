"""Fitted arguments, given to the real parsers."""

import runpy
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smrun.job.hyperparameters import as_arguments
from smrun.script.arguments import fit_arguments
from support.scripts import real_stack, write

PARSER = """
    import argparse
    def declare(parser):
        for name in ("fast", "quiet"):
            parser.add_argument(f"--{name}", action="store_true")
        group = parser.add_argument_group("more")
        group.add_argument("--no-shuffle", dest="shuffle", action="store_false")
        group.add_argument("--amp", action=argparse.BooleanOptionalAction, default=True)
        parser.add_argument("--layers", type=int, nargs="+", default=[1])
        parser.add_argument("--names", nargs="*")
        parser.add_argument("--shift", type=float)
        parser.add_argument("--text")
        parser.add_argument("--trap", type=bool)
    parser = argparse.ArgumentParser()
    declare(parser)
    result = parser.parse_args()
"""


def parsed(folder, arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train.py", *arguments])
        return runpy.run_path(str(folder / "train.py"))["result"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("code"), PARSER)


@settings(max_examples=60)
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "fast": st.booleans(),
            "no-shuffle": st.booleans(),
            "amp": st.booleans(),
            "layers": st.lists(st.integers(-9, 9), min_size=1),
            "names": st.lists(st.text("ab '", max_size=3)),
            "shift": st.floats(-1e-5, 1, allow_nan=False),
            "text": st.text("-a =[", max_size=4).filter(lambda text: text != "--"),
        },
    )
)
def test_the_script_gets_the_values_that_were_sent(folder, hyperparameters):
    arguments, notes = fit_arguments(folder, "train.py", hyperparameters)
    got = vars(parsed(folder, arguments))
    got["no-shuffle"] = not got["shuffle"]
    assert {key: got[key] for key in hyperparameters} == hyperparameters
    assert bool(notes) == (arguments != as_arguments(hyperparameters))


@pytest.mark.parametrize(
    ("hyperparameters", "expected"),
    [
        ({"fast": ""}, ["--fast"]),
        ({"fas": "true", "quiet": "False"}, ["--fas"]),
        ({"layers": "64 128"}, ["--layers", "64", "128"]),
        ({"names": "['q', 'v']"}, ["--names", "q", "v"]),
    ],
)
def test_other_spellings(folder, hyperparameters, expected):
    assert fit_arguments(folder, "train.py", hyperparameters)[0] == expected


@pytest.mark.parametrize(
    ("script", "hyperparameters"),
    [
        (PARSER, {"trap": False, "text": [1, 2], "names": "a b", "layers": 3, "shift": -0.5, "other": True}),
        (PARSER, {"fast": "perhaps"}),
        (PARSER.replace("parse_args", "parse_known_args"), {"fast": False}),
        (PARSER.replace("parse_args()", "parse_args([])"), {"fast": True}),
        (PARSER.replace('"--text"', '"text"'), {"fast": True}),
        (
            PARSER.replace("import argparse", "import argparse, sys; sys.argv = clean(sys.argv)"),
            {"fast": True},
        ),
        (PARSER + "    eval(result.names[0])", {"names": ["q"]}),
    ],
    ids=range(7),
)
def test_what_the_parser_may_take_is_left_alone(tmp_path, script, hyperparameters):
    write(tmp_path, script)
    assert fit_arguments(tmp_path, "train.py", hyperparameters) == (as_arguments(hyperparameters), [])


def test_dataclass_fields(tmp_path):
    script = """
        from dataclasses import dataclass, field
        from typing import List, Optional
        from transformers import HfArgumentParser
        from trl import ModelConfig
        @dataclass
        class Own:
            sizes: Optional[List[int]] = field(default=None, metadata={"help": "x"})
            merge: bool = False
            pack: bool = True
        result = HfArgumentParser((Own, ModelConfig)).parse_args_into_dataclasses()
    """
    sent = {
        "sizes": [1, 2],
        "merge": True,
        "no_pack": True,
        "lora_target_modules": ["q", "v"],
        "use_peft": False,
    }
    arguments, notes = fit_arguments(write(tmp_path, script), "train.py", sent, real_stack())
    own, model = parsed(tmp_path, arguments)
    assert (own.sizes, own.merge, own.pack) == ([1, 2], True, False)
    assert (model.lora_target_modules, model.use_peft) == (["q", "v"], False)
    assert len(notes) == 3


HYDRA = "import hydra, sys\n@hydra.main(config_name='c')\ndef main(cfg): pass\n"


def test_hydra(tmp_path):
    sent = {
        "optim.lr": 5e-05,
        "+extra": None,
        "on": True,
        "sizes": [1, "a b"],
        "map": {"k": 1},
        "note": "it's a, b=c",
        "out": "${paths.root}/x",
        "config_name": "big",
    }
    assert fit_arguments(write(tmp_path, HYDRA + "main()"), "train.py", sent)[0] == [
        "--config-name=big",
        "+extra=null",
        "map={k:1}",
        r"note='it\'s a, b=c'",
        "on=true",
        "optim.lr=5e-05",
        "out=${paths.root}/x",
        "sizes=[1,'a b']",
    ]


def test_a_hydra_script_that_converts_its_own_arguments_keeps_them(tmp_path):
    write(tmp_path, HYDRA + "sys.argv[1:] = convert(sys.argv)\nmain()")
    assert fit_arguments(tmp_path, "train.py", {"lr": 1})[0] == ["--lr", "1"]
