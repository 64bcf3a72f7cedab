"""Finds the folder that a MODEL argument means."""

import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sluice import _core
from sluice.errors import CheckpointError
from sluice.options import EngineOptions, core_options
from sluice.text.processor import TextProcessor

if TYPE_CHECKING:
    from sluice.hub import HubModel

Model = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def locate_model(model: Model, options: EngineOptions) -> Path:
    """The model's folder. A hub model is downloaded, if it can run with these options."""
    hub_model = _hub_model(model, options.get("revision"))
    return hub_model.download(core_options(options)) if hub_model else _local_path(model)


def locate_source(model: Model, revision: str | None = None) -> Path:
    """The folder of a model that is to be converted, and so need not fit in memory."""
    hub_model = _hub_model(model, revision)
    return hub_model.download_to_convert() if hub_model else _local_path(model)


def plan_model(model: Model, options: EngineOptions) -> dict[str, Any]:
    """The plan, or an estimate if the weights are not here. Downloads only configs."""
    if hub_model := _hub_model(model, options.get("revision")):
        folder, text = hub_model.folder, hub_model.plan_json(core_options(options))
    else:
        folder = _local_path(model)
        text = _core.plan_json(folder, core_options(options))
    TextProcessor(folder)  # refuses a damaged tokenizer, as loading would
    plan: dict[str, Any] = json.loads(text)
    return plan


def _hub_model(model: Model, revision: str | None) -> "HubModel | None":
    if not isinstance(model, str) or not _HUB_ID.fullmatch(model) or os.path.exists(model):
        return None
    from sluice.hub import HubModel

    return HubModel(model, revision)


def _local_path(model: Model) -> Path:
    path = os.path.expanduser(model)
    if not os.path.exists(path):
        raise CheckpointError(f"{path!r} is neither a folder nor a hub id of the form owner/name")
    return Path(path)
