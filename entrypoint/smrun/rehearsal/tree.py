"""Writes the /opt/ml tree that SageMaker would give a host."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from smrun.job.model import DEFAULT_GROUP


class Request(Struct, frozen=True, kw_only=True):
    """What an estimator would ask for."""

    source: Path
    program: str
    hosts: int = 1
    instance_type: str = "local"
    hyperparameters: dict[str, Any] = {}
    args: tuple[str, ...] = ()
    channels: dict[str, Path] = {}
    checkpoints: Path | None = None


def write_tree(
    base: Path, request: Request, hosts: Sequence[str], host: str, *, seen_as: Path, interface: str
) -> None:
    """The host sees `base` at `seen_as`. The folders of channels and checkpoints are the caller's to add."""
    group = {"instance_group_name": DEFAULT_GROUP, "instance_type": request.instance_type, "hosts": hosts}
    channel = {
        "TrainingInputMode": "File",
        "S3DistributionType": "FullyReplicated",
        "RecordWrapperType": "None",
    }
    files: dict[str, object] = {
        "config/hyperparameters.json": {
            "sagemaker_program": json.dumps(request.program),
            "sagemaker_submit_directory": json.dumps(str(request.source)),
            **{key: str(value) for key, value in request.hyperparameters.items()},
        },
        "config/resourceconfig.json": {
            "current_host": host,
            "current_instance_type": request.instance_type,
            "current_group_name": DEFAULT_GROUP,
            "hosts": sorted(hosts),
            "instance_groups": [group],
            "network_interface_name": interface,
        },
        "config/inputdataconfig.json": dict.fromkeys(request.channels, channel),
    }
    if request.checkpoints:
        files["config/checkpointconfig.json"] = {"LocalPath": str(seen_as / "checkpoints")}
    if request.args:
        # SDK v3's way, and the only one that hands a script its arguments exactly as they were typed.
        files["data/sm_drivers/sourcecode.json"] = {"args": request.args}
    for name, content in files.items():
        path = base / "input" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content, indent=2))
    for folder in ("input/data", "code", "model", "output/data"):
        (base / folder).mkdir(parents=True, exist_ok=True)
