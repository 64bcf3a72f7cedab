"""Finds the folder that a MODEL argument means."""

import json
import os
import re
from pathlib import Path
from typing import Any

from sluice import _core
from sluice.errors import CheckpointError
from sluice.options import EngineOptions, core_options
from sluice.text.model import TextModel

Model = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def locate_model(model: Model, options: EngineOptions) -> Path:
    """The model's folder. A hub model is downloaded, if it can run with these options."""
    if not _is_hub_id(model):
        return _local_path(model)
    from sluice.hub import HubModel

    return HubModel(os.fspath(model), options.get("revision")).download(core_options(options))


def locate_source(model: Model, revision: str | None = None) -> Path:
    """The folder of a model that is to be converted, and so need not fit in memory."""
    if not _is_hub_id(model):
        return _local_path(model)
    from sluice.hub import HubModel

    return HubModel(os.fspath(model), revision).download_to_convert()


def plan_model(model: Model, options: EngineOptions) -> dict[str, Any]:
    """The plan, or an estimate if the weights are not here. Downloads only configs."""
    if _is_hub_id(model):
        from sluice.hub import HubModel

        hub_model = HubModel(os.fspath(model), options.get("revision"))
        folder, text = hub_model.folder, hub_model.plan_json(core_options(options))
    else:
        folder = _local_path(model)
        text = _core.plan_json(folder, core_options(options))
    TextModel(folder)  # refuses a damaged tokenizer, as loading would
    plan: dict[str, Any] = json.loads(text)
    return plan


def _is_hub_id(model: Model) -> bool:
    return isinstance(model, str) and bool(_HUB_ID.fullmatch(model)) and not os.path.exists(model)


def _local_path(model: Model) -> Path:
    path = os.path.expanduser(model)
    if not os.path.exists(path):
        raise CheckpointError(f"{path!r} is neither a folder nor a hub id of the form owner/name")
    return Path(path)
