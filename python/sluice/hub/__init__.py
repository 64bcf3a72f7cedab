"""Models on the Hugging Face hub or on ModelScope."""

import os
from importlib.util import find_spec

from sluice.errors import CheckpointError, PlanError
from sluice.hub.gguf import GgufModel
from sluice.hub.hugging_face import HuggingFaceRepository
from sluice.hub.repository import Repository
from sluice.hub.safetensors import SafetensorsModel, weight_files

HubModel = GgufModel | SafetensorsModel


def open_model(repo_id: str, choice: str | None, revision: str | None, hub: str | None) -> HubModel:
    """`choice` names one of the repository's GGUF files."""
    repository = _open_repository(repo_id, revision, hub)
    names = repository.names()
    has_gguf = any(name.endswith(".gguf") for name in names)
    if choice is not None or (has_gguf and not weight_files(names)):
        return GgufModel(repository, choice)
    if repository.is_online and not weight_files(names):
        raise CheckpointError(f"{repo_id} has no .safetensors or .gguf files")
    return SafetensorsModel(repository)


def _open_repository(repo_id: str, revision: str | None, hub: str | None) -> Repository:
    if hub is None:
        is_asked = os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("true", "1")
        hub = "modelscope" if is_asked else "huggingface"
    if hub == "huggingface":
        return HuggingFaceRepository(repo_id, revision)
    if hub != "modelscope":
        raise PlanError(f"hub is {hub!r}; use huggingface or modelscope")
    if not find_spec("modelscope_hub"):
        raise CheckpointError("ModelScope needs its client: pip install modelscope-hub")
    from sluice.hub.modelscope import ModelScopeRepository

    return ModelScopeRepository(repo_id, revision)
