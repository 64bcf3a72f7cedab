"""Finds the folder or the GGUF file that a MODEL argument means."""

import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sluice import _core
from sluice.errors import CheckpointError
from sluice.gguf_files import choose_gguf
from sluice.options import EngineOptions, core_options
from sluice.text.processor import TextProcessor

if TYPE_CHECKING:
    from sluice.hub import HubModel

Model = str | os.PathLike[str]

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?", re.ASCII)


def locate_model(model: Model, options: EngineOptions) -> Path:
    """The model's folder or file. A hub model is downloaded, if it can run with these options."""
    hub_model = _hub_model(model, options)
    return hub_model.download(core_options(options)) if hub_model else _local_path(model)


def locate_source(model: Model, options: EngineOptions) -> Path:
    """The folder of a model that is to be converted, and so need not fit in memory."""
    hub_model = _hub_model(model, options)
    return hub_model.download_to_convert() if hub_model else _local_path(model)


def plan_model(model: Model, options: EngineOptions) -> dict[str, Any]:
    """The plan, or an estimate if the weights are not here. Downloads only configs and headers."""
    if hub_model := _hub_model(model, options):
        path, text = hub_model.path, hub_model.plan_json(core_options(options))
    else:
        path = _local_path(model)
        text = _core.plan_json(path, core_options(options))
    plan: dict[str, Any] = json.loads(text)
    if path.is_dir() or not plan["estimate"]:
        TextProcessor(path)  # refuses a damaged tokenizer, as loading would
    return plan


def _hub_model(model: Model, options: EngineOptions) -> "HubModel | None":
    match = _HUB_ID.fullmatch(model) if isinstance(model, str) else None
    if not match or os.path.exists(model) or os.path.exists(match[1]):
        return None
    if match[1].endswith(".gguf") and os.path.isdir(os.path.dirname(match[1])):
        return None  # a misspelt file
    from sluice.hub import open_model

    return open_model(match[1], match[2], options.get("revision"), options.get("hub"))


def _local_path(model: Model) -> Path:
    path = os.path.expanduser(model)
    folder, _, choice = path.rpartition(":")
    if not os.path.exists(path):
        if os.path.isdir(folder):
            return _gguf_in(Path(folder), choice)
        raise CheckpointError(
            f"{path!r} is neither a folder, a GGUF file nor a hub id of the form owner/name"
        )
    if not any(Path(path).glob("*.safetensors")) and _gguf_sizes(Path(path)):
        return _gguf_in(Path(path), None)
    return Path(path)


def _gguf_in(folder: Path, choice: str | None) -> Path:
    return folder / choose_gguf(str(folder), _gguf_sizes(folder), choice)[0]


def _gguf_sizes(folder: Path) -> dict[str, int]:
    """Large models are published with a subfolder for each quantisation."""
    files = filter(Path.is_file, [*folder.glob("*.gguf"), *folder.glob("*/*.gguf")])
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}
