"""Verifies a pushed image on AWS with two short jobs, which are billed to your account."""

import argparse
from pathlib import Path

from sagemaker.estimator import Estimator
from sagemaker.pytorch import PyTorch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image_uri")
parser.add_argument("role_arn")
parser.add_argument("--instance-type", default="ml.g4dn.xlarge")
args = parser.parse_args()

common = {
    "image_uri": args.image_uri,
    "role": args.role_arn,
    "instance_type": args.instance_type,
    "max_run": 15 * 60,
    "debugger_hook_config": False,
    "disable_profiler": True,
}

Estimator(
    base_job_name="smrun-selftest",
    container_entry_point=["smrun", "selftest", "--instance-type", args.instance_type],
    instance_count=1,
    **common,
).fit()

PyTorch(
    base_job_name="smrun-two-hosts",
    entry_point="train.py",
    source_dir=str(Path(__file__).resolve().parent / "src"),
    instance_count=2,
    **common,
).fit()

print("Both jobs passed.")
