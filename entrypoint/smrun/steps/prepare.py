"""From a job to its plan, with the code staged, the requirements installed and the checks passed."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from smrun import __version__
from smrun.base import log
from smrun.base.records import Check
from smrun.checks import suite
from smrun.cluster import network
from smrun.cluster.link import Cluster
from smrun.job.model import Job
from smrun.launch.model import Plan, Situation
from smrun.launch.plan import make_plan, refuse_model_parallel, situation
from smrun.launch.topology import world
from smrun.machine.environment import host_variables
from smrun.machine.model import Machine, Stack
from smrun.machine.probe import read_machine
from smrun.machine.stack import find_python, read_stack
from smrun.script.model import Script
from smrun.script.read import read_script
from smrun.script.setting import Setting
from smrun.source import requirements
from smrun.source.stage import stage
from smrun.steps import checkpoints, vetting
from smrun.steps.background import in_background
from smrun.steps.drift import Drift, moves
from smrun.steps.findings import find_in_child
from smrun.steps.journal import Journal
from smrun.steps.vetting import Records
from smrun.supervise.host import Setup
from smrun.supervise.start import passable
from smrun.supervise.warm import Warm

_SHOWN = ("torch", "transformers", "accelerate", "lightning")


@dataclass(frozen=True)
class Facts:
    job: Job
    machine: Machine
    stack: Stack
    case: Situation
    plan: Plan
    # The user's variables, and the script's whole environment.
    environ: Mapping[str, str]
    env: Mapping[str, str]


def script_of(job: Job, code_dir: Path | None) -> Script:
    if job.command:
        return Script(kind="shell", complete=False)
    if code_dir is None:
        return Script(kind="python" if job.program.endswith(".py") else "shell", complete=False)
    return read_script(code_dir, job.program, job.hyperparameters)


def _introduce(job: Job, machine: Machine, journal: Journal) -> None:
    gpus, hosts = machine.visible_gpus, job.resources.hosts
    hardware = f"{len(gpus)} x {gpus[0].name}, driver {machine.driver}" if gpus else "no GPU"
    log.info(
        f"version {__version__} on {job.host}, {f'one of {len(hosts)} hosts' if hosts[1:] else 'the only host'}: {job.instance_type}, {hardware}"
    )
    journal.report.job = {
        "name": job.name,
        "hosts": hosts,
        "instance_type": job.instance_type,
        "program": job.program,
        "hyperparameters": job.hyperparameters,
        "channels": job.raw_channels,
        "options": msgspec.to_builtins(job.options),
    }


def _install(job: Job, machine: Machine, stack: Stack, environ: Mapping[str, str], journal: Journal) -> Stack:
    requirements.install(job, stack, {**environ, **host_variables(job, machine, stack, environ)})
    installed = read_stack(stack.python, environ)
    journal.report.version_changes += moves(stack, installed)
    journal.event("installed requirements")
    return installed


def _plan(job: Job, machine: Machine, stack: Stack, environ: Mapping[str, str], scratch: Path) -> Facts:
    refuse_model_parallel(job, stack)
    code, hosts = job.paths.code, job.resources.hosts
    case = situation(job, len(machine.visible_gpus), stack, script_of(job, code), code)
    peer = next((host for host in hosts if host != job.host), None)
    plan = make_plan(
        job,
        machine,
        stack,
        case,
        environ,
        code_dir=code,
        scratch=scratch,
        interface=network.interface(job.resources.network_interface_name, peer),
        # Outside SageMaker, a lone host's name often means nothing.
        address_of=lambda host: host if peer or network.resolve(host) else "127.0.0.1",
    )
    return Facts(job, machine, stack, case, plan, environ, passable({**environ, **plan.env}, scratch))


def _advice(facts: Facts) -> Records:
    """From reading the script and asking the Hub, which one host does for all."""
    job, case, plan = facts.job, facts.case, facts.plan
    hub = in_background(lambda: suite.hub_checks(job, case.script, facts.env))
    setting = Setting(
        code_dir=job.paths.code,
        program=job.program,
        stack=facts.stack,
        hosts=len(plan.topology.hosts),
        ranks_per_host=plan.topology.nproc_per_node,
        launcher=plan.launcher,
        instance_type=job.instance_type,
        hyperparameters=None if job.leading_args else job.hyperparameters,
        channels=tuple(job.channels),
        environ=dict(facts.environ),
        accelerate_config=job.paths.code / case.accelerate_config
        if plan.launcher == "accelerate" and case.accelerate_config
        else None,
        checkpoints_present=checkpoints.folder(job).is_dir() and any(checkpoints.folder(job).iterdir()),
        requirements=None,
    )
    findings = find_in_child(setting) if case.script.kind != "shell" else []
    return Records(hub.result(), findings)


def _check(facts: Facts, first: list[Check], warm: Warm, cluster: Cluster, journal: Journal) -> None:
    job, machine, stack, plan, script = facts.job, facts.machine, facts.stack, facts.plan, facts.case.script
    advice = in_background(lambda: _advice(facts)) if cluster.is_leader else None
    needs_torch = (
        bool(plan.start.module)
        or plan.forms_group
        or any(each.module.partition(".")[0] == "torch" for each in script.imports)
    )
    checks = [
        *first,
        *suite.stack_checks(job, machine, stack, script, facts.env, warm.probe, needs_torch=needs_torch),
    ]
    _stop_early(job, checks, journal)
    checks += suite.cluster_checks(
        job,
        world(job),
        facts.case.ranks if plan.launcher == "python" else plan.topology.local_ranks,
        machine,
        stack,
        script,
        facts.env,
        warm.probe,
        cluster,
        forms_group=plan.forms_group,
        master_addr=plan.topology.master_addr,
        master_port=plan.topology.master_port,
    )
    checks += [Check("launcher", "warn", warning, host=job.host) for warning in plan.warnings]
    extra = advice.result() if advice else Records()
    own = Records([*checks, *extra.checks], extra.findings)
    records = cluster.agree("checks", own, vetting.merge, Records, Records)
    # In a large job the merged records leave out most hosts' passes.
    records = Records(list(dict.fromkeys([*records.checks, *own.checks])), records.findings)
    journal.report.checks, journal.report.findings = records.checks, records.findings
    vetting.announce(records, job.host, job.options.checks)
    log.info(f"checks: {vetting.tally(own.checks)}")


def _stop_early(job: Job, checks: list[Check], journal: Journal) -> None:
    """A host that is doomed by itself waits neither for an install nor for the other hosts."""
    if job.options.checks != "warn" and vetting.fatal(Records(checks), "on"):
        journal.report.checks = checks
        vetting.announce(Records(checks), job.host, job.options.checks)


def prepare(
    job: Job, environ: Mapping[str, str], cluster: Cluster, journal: Journal, scratch: Path
) -> tuple[Setup, Warm | None]:
    checking = job.options.checks != "off"
    machine = read_machine(environ)
    _introduce(job, machine, journal)
    stage(job, environ)
    journal.event("staged the code")
    stack = read_stack(find_python(job.options.python), environ)
    first = suite.host_checks(job, machine, environ) if checking else []
    if requirements.needs_install(job, stack):
        _stop_early(job, first, journal)
        stack = _install(job, machine, stack, environ, journal)
    journal.report.versions = stack.versions
    shown = [f"{name} {stack.versions[name]}" for name in _SHOWN if name in stack.versions]
    log.info(", ".join([f"stack: Python {stack.markers.get('python_full_version')}", *shown]))

    facts = _plan(job, machine, stack, environ, scratch)
    plan = facts.plan
    journal.report.plan = plan.summary()
    warm = Warm(stack.python, facts.env, job.paths.code) if checking or plan.start.module else None
    if warm and checking:
        _check(facts, first, warm, cluster, journal)
        journal.event("passed the checks")
    else:
        for warning in plan.warnings:
            log.warn(warning)
    if warm and not plan.start.module:
        warm.close()
        warm = None
    log.info(f"launcher: {plan.launcher}, because {plan.reason}")
    for note in plan.notes:
        log.info(note)

    drift = Drift(stack, environ, journal.report.version_changes)
    gpus = tuple(gpu.index for gpu in machine.visible_gpus)
    return Setup(plan, facts.env, job.paths.code, scratch, gpus, drift.look, drift.explain), warm
