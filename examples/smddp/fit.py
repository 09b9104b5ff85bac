"""The call that SMDDP needed, with a new image. Usage: fit.py IMAGE_URI ROLE_ARN s3://BUCKET/DATA/"""

import sys
from pathlib import Path

from sagemaker.pytorch import PyTorch

image_uri, role, data = sys.argv[1:]

estimator = PyTorch(
    image_uri=image_uri,
    role=role,
    entry_point="train.py",
    source_dir=str(Path(__file__).parent),
    # SMDDP itself ran only on the largest p3 and p4 hosts. The stand-in runs on any.
    instance_type="ml.g5.12xlarge",
    instance_count=2,
    distribution={"smdistributed": {"dataparallel": {"enabled": True}}},
    hyperparameters={"model": "distilbert/distilgpt2", "steps": 100},
)
estimator.fit({"train": data})
