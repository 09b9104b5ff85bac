"""`smrun serve`: what `estimator.deploy()` starts, because it reuses the training image."""

import argparse

from smrun.base.errors import JobError


def main(args: argparse.Namespace) -> int:
    raise JobError(
        "This image only trains: it has no model server, so it cannot back an endpoint or a transform job.",
        "Deploy the job's model.tar.gz with an inference image, such as AWS's for Hugging Face, PyTorch or "
        "large models (LMI): estimator.deploy(..., image_uri=INFERENCE_IMAGE) in SDK v2, or "
        "ModelBuilder(image_uri=INFERENCE_IMAGE, ...) in v3.",
    )
