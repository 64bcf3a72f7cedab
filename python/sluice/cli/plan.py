"""`sluice plan`: what would run, why, and in how much memory."""

from typing import Any

from sluice.cli.flags import ENGINE_FLAGS, JsonFlag, ModelArgument
from sluice.cli.terminal import print_result, print_table
from sluice.locate import plan_model
from sluice.options import EngineOptions
from sluice.units import format_bytes, format_parameters


@ENGINE_FLAGS.passed_as("engine")
def plan(
    model: ModelArgument,
    *,
    as_json: JsonFlag = False,
    engine: EngineOptions,
) -> None:
    """Show what would run, why, and in how much memory. Loads no weights."""
    print_result(plan_model(model, engine), _print_plan, as_json=as_json)


def _print_plan(plan: dict[str, Any]) -> None:
    model = plan["model"]
    size = format_parameters(model["parameters"])
    print(f"{model['type']}: {model['layers']} layers, {size} parameters")
    if plan["estimate"]:
        print("This is an estimate from the metadata, since the weights are not here.")
    for warning in plan["warnings"]:
        print(f"Warning: {warning}")

    print()
    print_table(
        (
            (
                row["role"],
                row["stored"],
                row["computed"],
                row["matrices"],
                format_bytes(row["bytes"]),
            )
            for row in plan["modules"]
        ),
        header=("Weights", "Stored", "Computed", "Matrices", "Memory"),
    )

    values = {
        f"{section}.{name}": format_bytes(value) if name.endswith("_bytes") else value
        for section, fields in plan.items()
        if isinstance(fields, dict) and section not in ("model", "reasons")
        for name, value in fields.items()
        if value is not None
    }
    reasons = plan["reasons"]
    print()
    print_table(
        ((field, values.get(field, ""), reasons.get(field, "")) for field in values | reasons),
        header=("Choice", "Value", "Why"),
    )
