"""Trains on two spot instances. Usage: fit.py IMAGE_URI ROLE_ARN s3://BUCKET/DATA/"""

import sys
import time
from pathlib import Path

from sagemaker.pytorch import PyTorch

image_uri, role, data = sys.argv[1:]

estimator = PyTorch(
    image_uri=image_uri,
    role=role,
    entry_point="train.py",
    source_dir=str(Path(__file__).parent),
    instance_type="ml.g5.xlarge",
    instance_count=2,
    hyperparameters={"model": "distilbert/distilgpt2", "steps": 2000, "save-every": 200},
    use_spot_instances=True,
    max_run=3600,
    max_wait=7200,
    # A prefix for this run alone: a job resumes from whatever it finds there.
    checkpoint_s3_uri=f"s3://{data.split('/')[2]}/checkpoints/{time.strftime('ddp-spot-%Y%m%d-%H%M%S')}",
)
estimator.fit({"train": data})
