"""Shards a 4-bit model over eight GPUs. Usage: fit.py IMAGE_URI ROLE_ARN s3://BUCKET/DATA/"""

import sys
from pathlib import Path

from sagemaker.pytorch import PyTorch

image_uri, role, data = sys.argv[1:]

estimator = PyTorch(
    image_uri=image_uri,
    role=role,
    entry_point="train.py",
    source_dir=str(Path(__file__).parent),
    instance_type="ml.g5.12xlarge",
    instance_count=2,
    # No `distribution`: smrun finds accelerate_config.yaml beside the script, and starts accelerate.
    hyperparameters={"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "steps": 100},
)
estimator.fit({"train": data})
