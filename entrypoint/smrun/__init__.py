"""smrun: the entrypoint of a SageMaker training image."""

__version__ = "0.1.0"
