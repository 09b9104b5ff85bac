"""Trains on two hosts with four GPUs each. Usage: fit.py IMAGE_URI ROLE_ARN s3://BUCKET/DATA/"""

import sys
from pathlib import Path

from sagemaker.pytorch import PyTorch

image_uri, role, data = sys.argv[1:]

# No distribution=: smrun sees the Trainer, and starts one rank for each GPU.
estimator = PyTorch(
    image_uri=image_uri,
    role=role,
    entry_point="train.py",
    source_dir=str(Path(__file__).parent),
    instance_type="ml.g5.12xlarge",
    instance_count=2,
    hyperparameters={"model": "distilbert/distilgpt2", "steps": 100},
)
estimator.fit({"train": data})
