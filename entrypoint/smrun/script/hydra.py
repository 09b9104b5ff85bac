"""Hyperparameters as Hydra's overrides."""

import re
from collections.abc import Mapping
from typing import Any

_OWN_OPTIONS = {"config-name", "config-path", "config-dir"}
_BARE = re.compile(r"[\w/:+.$%*@?|-]+", re.ASCII)
# Text that is in Hydra's grammar already: a list, a dictionary, a quotation or an interpolation.
_WRITTEN_FOR_HYDRA = re.compile(r"\[.*\]|\{.*\}|'.*'|\".*\"|[\w/.-]*\$\{.*\}[\w/.-]*")


def _value(value: Any, *, outermost: bool = False) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, list):
        return f"[{','.join(map(_value, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_value(item)}" for key, item in value.items()) + "}"
    text = str(value)
    if _BARE.fullmatch(text) or (outermost and _WRITTEN_FOR_HYDRA.fullmatch(text)):
        return text
    # Inside quotes, only the backslashes before a quote are escapes.
    return "'" + re.sub(r"(\\*)('|\Z)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), text) + "'"


def overrides(hyperparameters: Mapping[str, Any]) -> list[str]:
    """Hydra's own options come first, since its parser wants the overrides in one run."""
    own = {
        key: key.replace("_", "-") for key in sorted(hyperparameters) if key.replace("_", "-") in _OWN_OPTIONS
    }
    return [f"--{name}={hyperparameters[key]}" for key, name in own.items()] + [
        f"{key}={_value(hyperparameters[key], outermost=True)}"
        for key in sorted(hyperparameters)
        if key not in own
    ]
