"""The table of causes."""

from smrun.diagnose.model import Diagnosis, Frame

_FIXES = {
    "hang": "Make every rank reach the same collectives: look for one under a condition on the rank.",
    "collective-mismatch": "Make every rank call the same collectives in the same order.",
    "rank-left-early": "Give every rank the same number of steps, and do not return early on one.",
    "host-lost": "Run the job again; with checkpoint_s3_uri it resumes from its last checkpoint.",
    "stopped": "Raise max_run if the job ran out of time; with checkpoint_s3_uri it can resume.",
    "collective-timeout": "Prepare the data before the job, or raise ddp_timeout.",
    "rendezvous-failure": "Let the job's security group accept all traffic from itself.",
    "version-skew": "Remove the pin from requirements.txt, or pin releases that fit each other.",
}


def known(name: str, error: str, frame: Frame | None = None) -> Diagnosis:
    """The diagnosis for a cause that the supervisor has established by itself."""
    curable = name in ("hang", "collective-timeout", "host-lost")
    return Diagnosis(cause=name, error=error, frame=frame, fix=_FIXES[name], curable=curable)


def is_import_failure(diagnosis: Diagnosis) -> bool:
    """Whether a package that was added, moved or removed could explain it."""
    return diagnosis.error.startswith(("ImportError", "ModuleNotFoundError"))
