"""Which files of a repository make up a safetensors checkpoint."""

import fnmatch
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sluice import _core
from sluice.errors import CheckpointError, PlanError
from sluice.files import read_json_object
from sluice.hub.repository import Repository, check_fits
from sluice.text.tokenizer_config import TEMPLATE_FILES

_CONFIG_FILES = (
    "config.json",
    "generation_config.json",
    "quant_model_description*.json",
    "hf_quant_config.json",
    "quantize_config.json",
)
_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "*processor_config.json",
    *TEMPLATE_FILES.values(),
)
_OTHER_ENGINES_FILES = (
    "added_tokens.json",
    "merges.txt",
    "vocab.json",
    "LICENSE*",
    "NOTICE*",
)
# A repository may hold several copies of the weights. The core reads the first kind that matches.
_WEIGHT_FILES = [
    f"{prefix}*.safetensors{suffix}"
    for prefix in ("quant_model", "model", "")
    for suffix in (".index.json", "")
]
# Parts of a model that tools save beside the shards, and leave out of the index.
_SIDE_FILES = ("*mtp*.safetensors", "*draft*.safetensors", "*lm_head*.safetensors")
_TOWER_FILES = ("*visual*.safetensors", "*vision*.safetensors")


class SafetensorsModel:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self.path = repository.folder
        if "config.json" not in repository.names():
            repository.require_online()
            raise CheckpointError(f"{repository.id} has no config.json")
        repository.fetch_matching(_CONFIG_FILES)
        repository.record_ref(replace=False)

    def plan_json(self, options: _core.EngineOptions) -> str:
        weights = self._weights(_side_files(options))
        self._repository.verify(weights)
        if self._repository.missing(weights):
            return self._estimate(options)
        return _core.plan_json(self.path, options)

    def download(self, options: _core.EngineOptions) -> Path:
        """Fetches what running the model needs, once memory and disk are known to suffice."""
        weights = self._weights(_side_files(options))
        self._repository.download(weights, _TEXT_FILES, lambda: check_fits(self._estimate(options)))
        return self.path

    def download_to_convert(self) -> Path:
        """The same with no regard to memory, and with the small files that other engines need."""

        def check_readable() -> None:
            with suppress(PlanError):
                self._estimate(_core.EngineOptions())

        weights = self._weights(_SIDE_FILES + _TOWER_FILES)
        self._repository.download(weights, _TEXT_FILES + _OTHER_ENGINES_FILES, check_readable)
        return self.path

    def _weights(self, side_files: Iterable[str]) -> list[str]:
        available = self._repository.names()
        names = weight_files(available) or ["model.safetensors"]
        if names[0].endswith(".index.json"):
            names = self._shards(names[0], available)
        beside = [name for pattern in side_files for name in fnmatch.filter(available, pattern)]
        return list(dict.fromkeys(names + [name for name in beside if "/" not in name]))

    def _shards(self, index: str, available: list[str]) -> list[str]:
        weight_map = read_json_object(self._repository.fetch(index)).get("weight_map")
        if not isinstance(weight_map, dict):
            raise CheckpointError(f"{self._repository.id}: {index} has no weight_map")
        names = sorted(set(map(str, weight_map.values())))
        if "model.safetensors" in available and set(names).isdisjoint(available):
            return ["model.safetensors"]  # the shards were merged, and their index left behind
        for name in names:
            if self._repository.is_online and name not in available:
                raise CheckpointError(
                    f"{self._repository.id} lacks the shard {name}, which {index} names"
                )
        return names

    def _estimate(self, options: _core.EngineOptions) -> str:
        """Plans from a copy of the configs, since the cache may hold some shards but not all."""
        with self._repository.scratch_folder() as configs:
            for pattern in _CONFIG_FILES:
                for path in self.path.glob(pattern):
                    shutil.copy(path, configs)
            return _core.plan_json(configs, options)


def _side_files(options: _core.EngineOptions) -> tuple[str, ...]:
    return _SIDE_FILES if options.language_model_only else _SIDE_FILES + _TOWER_FILES


def weight_files(names: Iterable[str]) -> list[str]:
    """The indexes of shards or, if there is none, the shards themselves."""
    top_level = sorted(name for name in names if "/" not in name)
    matches = (fnmatch.filter(top_level, pattern) for pattern in _WEIGHT_FILES)
    return next(filter(None, matches), [])
