"""usage, in the SDK v3 environment: submit_v3.py IMAGE SOURCE_DIR JOB_AS_JSON"""

import json
import sys
from pathlib import Path

from sagemaker.train import distributed
from sagemaker.train.configs import Compute, InputData, SourceCode
from sagemaker.train.model_trainer import Mode, ModelTrainer

image, source, job = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
if "source_code" in job:
    job["source_code"] = SourceCode(source_dir=source, **job["source_code"])
if "distributed" in job:
    name, settings = job["distributed"]
    job["distributed"] = getattr(distributed, name)(**settings)
inputs = [InputData(channel_name=name, data_source=path) for name, path in job.pop("inputs", {}).items()]

ModelTrainer(
    training_image=image,
    base_job_name="smrun-test",
    compute=Compute(instance_type="local_cpu", instance_count=job.pop("instance_count", 1)),
    training_mode=Mode.LOCAL_CONTAINER,
    local_container_root=str(Path.cwd()),
    **job,
).train(inputs or None)
