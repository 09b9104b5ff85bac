"""Lightning's own idea of the cluster, against the real one."""

from smrun.base.text import counted
from smrun.script import usage
from smrun.script.rules.case import Case, Mistake, Mistakes, severity
from smrun.script.usage import LIGHTNING
from smrun.script.walk.values import Call, Instance, Table, constant, options

_NODES = 'len(json.loads(os.environ["SM_HOSTS"]))'


def _training(case: Case) -> list[Call]:
    """One that only tests or predicts may well take a single device."""
    made = [call for call in case.trace.calls_to(rf"{LIGHTNING}(?:Trainer|Fabric)") if call.context.expected]
    fitted = [call.receiver for call in case.trace.calls_to(rf"{LIGHTNING}Trainer\(\)\.fit")]
    return [call for call in made if call in fitted or call.path.endswith("Fabric") or not fitted]


def _nodes(case: Case, call: Call) -> Mistakes:
    hosts, given = case.setting.hosts, call.get("num_nodes")
    nodes = constant(given)
    if given is None and not call.arguments.open and "lightning_nodes_free" not in case.script.traits:
        nodes = 1
    if isinstance(nodes, int) and nodes != hosts:
        # Without a launcher, each host would train alone.
        status = severity(call.context) if case.launched or nodes > hosts else "warn"
        message = (
            f"num_nodes is {nodes}{'' if given else ' by default'}, but the job has {counted(hosts, 'host')}"
        )
        yield Mistake(call.place_of("num_nodes"), message, f"Pass num_nodes={_NODES}", status)


def _devices(case: Case, call: Call) -> Mistakes:
    devices, ranks = usage.lightning_devices(call), case.setting.ranks_per_host
    gpus = None if constant(call.get("accelerator")) == "cpu" else case.gpus
    place, fix = call.place_of("devices"), 'Remove it, or pass devices="auto"'
    if devices is None:
        return
    if gpus and devices > gpus:
        message = f"devices is {devices}, but {case.setting.instance_type} has {counted(gpus, 'GPU')}"
        yield Mistake(place, message, fix, severity(call.context))
    elif case.launched and ranks and devices != ranks:
        message = f"devices is {devices}, but the launcher starts {counted(ranks, 'rank')} on each host"
        yield Mistake(place, message, f"{fix}, or set smrun_nproc_per_node={devices}", severity(call.context))
    elif gpus and devices < gpus and not case.launched:
        yield Mistake(
            place, f"devices is {devices}, so {gpus - devices} of each host's {gpus} GPUs stay idle", fix
        )


def lightning_cluster(case: Case) -> Mistakes:
    for call in _training(case):
        yield from _nodes(case, call)
        yield from _devices(case, call)
    hosts, given = case.setting.hosts, case.setting.hyperparameters or {}
    for call in case.trace.calls_to(rf"{LIGHTNING}LightningCLI") if hosts > 1 else ():
        defaults = call.get("trainer_defaults") or Table()
        elsewhere = call.get("args") or call.get("parser_kwargs") or {"config", "c", "trainer"} & given.keys()
        if isinstance(defaults, Table) and not defaults.open and not elsewhere and call.context.expected:
            nodes = given.get("trainer.num_nodes") or constant(usage.item(defaults, "num_nodes"), None)
            if nodes != hosts and (nodes or "num_nodes" not in defaults.entries):
                message = f"LightningCLI's num_nodes is {nodes or 1}, but the job has {hosts} hosts"
                yield Mistake(call.place, message, f"Set the hyperparameter trainer.num_nodes to {hosts}")


def smddp_fsdp(case: Case) -> Mistakes:
    strategies = rf"{LIGHTNING}FSDPStrategy"
    for call, _, entry in case.settings(strategies, "process_group_backend"):
        if constant(entry.value) != "smddp":
            continue
        yield Mistake(
            entry.place,
            "FSDPStrategy names the backend smddp. AWS's library lacks collectives that FSDP needs, and here the "
            "name only stands for NCCL",
            "Remove process_group_backend",
        )
        environment = call.get("cluster_environment")
        if environment and all(
            isinstance(one, Instance) or usage.made_by(one) for one in options(environment)
        ):
            yield Mistake(
                call.place_of("cluster_environment"),
                "A hand-made cluster environment overrides the ranks that Lightning would read from the launcher",
                "Remove cluster_environment",
            )
