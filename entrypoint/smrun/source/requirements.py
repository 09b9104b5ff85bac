"""Installs what the job asks for beside the stack."""

import os
from collections.abc import Mapping
from pathlib import Path

from smrun.base.errors import JobError
from smrun.job.model import Job
from smrun.machine.model import Stack
from smrun.source.entry_point import is_package


def requirements_path(job: Job, folder: Path) -> Path | None:
    """The file that will be installed. As with the toolkit, a shell script is left to install its own."""
    python = job.program.lower().endswith(".py") or is_package(job.program, folder)
    if job.options.requirements == "off" or not job.requirements or not (python or job.command):
        return None
    path = folder / job.requirements
    if os.path.isfile(path):
        return path
    others = sorted(path.parent.glob("*")) if os.path.isdir(path.parent) else []
    return next(
        (other for other in others if other.name.lower() == path.name.lower() and other.is_file()), None
    )


def _installs_itself(job: Job) -> bool:
    return job.options.requirements != "off" and is_package(job.program, job.paths.code)


def needs_install(job: Job, stack: Stack) -> bool:
    if _installs_itself(job):
        return True
    if (path := requirements_path(job, job.paths.code)) is None:
        return False
    from smrun.source.requirements_file import read_requirements
    from smrun.source.satisfied import is_satisfied

    try:
        return not is_satisfied(read_requirements(path), stack)
    except JobError:
        if job.options.requirements == "pip":
            return True  # pip is the judge of its own files.
        raise


def install(job: Job, stack: Stack, environ: Mapping[str, str]) -> None:
    if needs_install(job, stack):
        from smrun.source.guard import install_job

        install_job(job, stack, environ, requirements_path(job, job.paths.code), _installs_itself(job))
