"""All checks, in the four rounds in which a job meets them."""

from collections.abc import Mapping, Sequence

from smrun.base.records import Check
from smrun.checks.probing import Prober
from smrun.cluster.link import Cluster
from smrun.job.model import Job
from smrun.machine.model import Machine, Stack
from smrun.script.model import Script

EVERYTHING = Script()


def host_checks(job: Job, machine: Machine, environ: Mapping[str, str]) -> list[Check]:
    return []


def stack_checks(
    job: Job,
    machine: Machine,
    stack: Stack,
    script: Script,
    environ: Mapping[str, str],
    prober: Prober,
    *,
    needs_torch: bool,
) -> list[Check]:
    return []


def cluster_checks(
    job: Job,
    world: Sequence[str],
    ranks: int,
    machine: Machine,
    stack: Stack,
    script: Script,
    environ: Mapping[str, str],
    prober: Prober,
    cluster: Cluster,
    *,
    forms_group: bool,
    master_addr: str,
    master_port: int,
) -> list[Check]:
    return []


def hub_checks(job: Job, script: Script, environ: Mapping[str, str]) -> list[Check]:
    return []
