"""Trains on two containers with the SageMaker SDK v2 in local mode. It needs no AWS account."""

import sys
from pathlib import Path

import boto3
from sagemaker.local import LocalSession
from sagemaker.pytorch import PyTorch

output = Path("smrun-out/local-mode").resolve()
output.mkdir(parents=True, exist_ok=True)

# Local mode insists on keys, a region and a role. With local code and no telemetry it uses none of them.
session = LocalSession(
    boto3.Session(aws_access_key_id="unused", aws_secret_access_key="unused", region_name="us-east-1"),
    sagemaker_config={
        "SchemaVersion": "1.0",
        "SageMaker": {"PythonSDK": {"Modules": {"TelemetryOptOut": True}}},
    },
)
session.config = {"local": {"local_code": True, "container_config": {"shm_size": "2g"}}}

estimator = PyTorch(
    image_uri=sys.argv[1] if len(sys.argv) > 1 else "smrun:latest",
    entry_point="train.py",
    source_dir=str(Path(__file__).resolve().parent / "src"),
    hyperparameters={"steps": 100},
    instance_type="local",
    instance_count=2,
    role="arn:aws:iam::111111111111:role/unused",
    output_path=f"file://{output}",
    sagemaker_session=session,
)
estimator.fit()
print("The model is in", estimator.model_data)
