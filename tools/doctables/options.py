"""The table of options."""

from smrun.job.options import allowed, fields, value_type


def table() -> str:
    rows = ["| Name | Default | Values | Meaning |", "|---|---|---|---|"]
    for name, field in fields().items():
        default = "unset" if field.default is None else f"`{field.default}`"
        meaning = field.type.extra_json_schema["description"]
        rows.append(f"| `{name}` | {default} | {allowed(value_type(field))} | {meaning} |")
    return "\n".join(rows)
