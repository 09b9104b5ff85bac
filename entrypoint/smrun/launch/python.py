"""One process a host, started directly."""

from smrun.launch.model import Start, Target, Topology
from smrun.script.model import Script


def start(topology: Topology, target: Target, script: Script) -> Start:
    """A stray LOCAL_RANK makes accelerate refuse a spread model, and Lightning start no workers."""
    upset_by_ranks = script.first(
        "accelerate", "trainer", "lightning", "lightning_one_device", "starts_workers", "ranks_from_hosts"
    )
    if upset_by_ranks or not script.first("group_from_env"):
        return Start(command=target.argv)
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    own_store = {"MASTER_ADDR": "127.0.0.1"} if topology.node_rank else {}
    return Start(command=target.argv, env=alone | own_store)
