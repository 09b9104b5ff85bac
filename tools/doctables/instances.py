"""The GPU instance types that smrun has expectations of."""

from smrun.machine.instances import FAMILIES


def table() -> str:
    lines = ["| `ml.` | GPU | GB each | Capability | GPUs by size |", "|---|---|---|---|---|"]
    for name, family in FAMILIES.items():
        sizes: dict[int, list[str]] = {}
        for size, (gpus, _) in family.sizes.items():
            sizes.setdefault(gpus, []).append(size.replace("large", "l"))
        counts = "; ".join(f"{', '.join(names)}: {gpus}" for gpus, names in sizes.items())
        major, minor = family.capability
        lines.append(f"| {name} | {family.gpu} | {family.gib} | {major}.{minor} | {counts} |")
    return "\n".join(lines)
