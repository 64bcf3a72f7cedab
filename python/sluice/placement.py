"""Placement files, made from counts of the experts' load."""

import operator
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, SupportsIndex

from sluice import _core
from sluice.errors import CheckpointError, PlanError
from sluice.files import read_json_object


class Imbalance(NamedTuple):
    """The busiest rank's load over the mean rank's. 1 is perfect."""

    before: float
    after: float


def is_placement_file(path: Path) -> bool:
    try:
        return (
            path.suffix != ".safetensors"  # too large to read
            and read_json_object(path).get("format") == "sluice-expert-placement"
        )
    except CheckpointError:
        return False


def write_placement(
    file: str | os.PathLike[str],
    load: Iterable[Iterable[SupportsIndex]],
    *,
    ep_size: int,
    redundant: int = 0,
) -> Imbalance:
    """Writes a file for `expert_placement` that evens out `load`, as `LLM.expert_load` gives it.

    Each layer gets up to `redundant` more copies of its hot experts.
    """
    path = Path(file).expanduser()
    try:
        counts = [[operator.index(count) for count in layer] for layer in load]
        result = _core.write_placement(path, counts, ep_size, redundant)
    except TypeError:
        raise PlanError(
            "load must be 64-bit integers [MoE layers, experts], and ep_size and redundant integers"
        ) from None
    return Imbalance(result.before, result.after)
