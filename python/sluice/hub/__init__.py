"""Models on the Hugging Face hub, kept in the cache that its other clients share."""

from sluice.errors import CheckpointError
from sluice.hub.gguf import GgufModel
from sluice.hub.repository import Repository
from sluice.hub.safetensors import SafetensorsModel, weight_files

HubModel = GgufModel | SafetensorsModel


def open_model(repo_id: str, choice: str | None, revision: str | None) -> HubModel:
    """`choice` names one of the repository's GGUF files."""
    repository = Repository(repo_id, revision)
    names = repository.names()
    has_gguf = any(name.endswith(".gguf") for name in names)
    if choice is not None or (has_gguf and not weight_files(names)):
        return GgufModel(repository, choice)
    if repository.is_online and not weight_files(names):
        raise CheckpointError(f"{repo_id} has no .safetensors or .gguf files")
    return SafetensorsModel(repository)
