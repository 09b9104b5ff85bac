"""usage, in the SDK v2 environment: submit_v2.py IMAGE SOURCE_DIR JOB_AS_JSON"""

import json
import sys
from pathlib import Path

from sagemaker.estimator import Estimator
from sagemaker.huggingface import HuggingFace
from sagemaker.local import LocalSession
from sagemaker.pytorch import PyTorch

image, source, job = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
session = LocalSession()
session.config = {"local": {"local_code": True}}

kind = {"Estimator": Estimator, "HuggingFace": HuggingFace, "PyTorch": PyTorch}[job.pop("estimator")]
inputs = job.pop("inputs", None)
defaults = {
    "image_uri": image,
    "entry_point": "train.py",
    "source_dir": source,
    "instance_type": "local",
    "instance_count": 1,
    "role": "arn:aws:iam::111111111111:role/unused",
    "output_path": f"file://{Path.cwd()}",
    "sagemaker_session": session,
}
if kind is HuggingFace:
    defaults["py_version"] = None
kind(**{**defaults, **job}).fit(inputs)
