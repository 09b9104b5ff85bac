"""torchrun with a static rendezvous, which takes its leader from the command line, not from a host name."""

from smrun.launch.model import Start, Target, Topology


def entry_words(target: Target, *, module_flag: str, program_flag: str) -> list[str]:
    """`--` keeps a launcher from reading the script's `--log` as an abbreviation of its own options."""
    if not target.is_python:
        return [program_flag, "--", *target.entry, *target.args]
    *is_module, name = target.entry
    return [*([module_flag] if is_module else []), "--", name, *target.args]


def start(topology: Topology, target: Target) -> Start:
    command = [
        "torchrun",
        *("--nnodes", str(len(topology.hosts)), "--nproc_per_node", str(topology.nproc_per_node)),
        *("--master_addr", topology.master_addr, "--master_port", str(topology.master_port)),
        *("--node_rank", str(topology.node_rank)),
        *entry_words(target, module_flag="--module", program_flag="--no_python"),
    ]
    return Start(command=command, module="torch.distributed.run", argv=command)
