"""`sluice plan`: what would run, why, and in how much memory."""

from typing import Annotated, Any

import typer

from sluice.cli.flags import PLAN_FLAGS, JsonFlag, ModelArgument
from sluice.cli.terminal import print_result, print_table
from sluice.errors import PlanError
from sluice.locate import plan_model
from sluice.options import EngineOptions
from sluice.units import format_bytes, format_parameters


@PLAN_FLAGS.passed_as("engine")
def plan(
    model: ModelArgument,
    *,
    check: Annotated[bool, typer.Option(help="Fail unless the model would run.")] = False,
    as_json: JsonFlag = False,
    engine: EngineOptions,
) -> None:
    """Show what would run, why, and in how much memory. Loads no weights."""
    if check:  # a slower tier passes only if it was asked for
        engine.setdefault("expert_device", "auto" if "expert_memory" in engine else "same")
        engine.setdefault("expert_memory", "all")
    result = plan_model(model, engine)
    print_result(result, _print_plan, as_json=as_json)
    if check and not (result["fits"] and result["supported"]):
        raise PlanError("; ".join(result["warnings"]))


def _print_plan(plan: dict[str, Any]) -> None:
    model = plan["model"]
    size = format_parameters(model["parameters"])
    summary = f"{model['type']}: {model['layers']} layers, {size} parameters"
    if table := plan.get("ngram_table"):
        summary += f", {format_parameters(table['parameters'])} of them in the n-gram table"
    print(summary)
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
        f"{section}.{name}": format_bytes(value) if "bytes" in name else value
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
