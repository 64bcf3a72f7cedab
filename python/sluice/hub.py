"""Models on the Hugging Face hub, kept in the cache that its other clients share."""

import fnmatch
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import errors as hf_errors

from sluice import _core
from sluice.errors import CheckpointError, Error, PlanError
from sluice.files import read_json_object
from sluice.text.config import TEMPLATE_FILES
from sluice.units import format_bytes, format_parameters

_CONFIG_FILES = ("config.json", "generation_config.json", "quant_model_description*.json")
_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    *TEMPLATE_FILES.values(),
)
_OTHER_ENGINES_FILES = (
    "*processor_config.json",
    "added_tokens.json",
    "chat_template.json",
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
_TIMEOUT_S = 10


class HubModel:
    """A repository's newest revision or, if the hub does not answer, the cached one."""

    def __init__(self, repo_id: str) -> None:
        self._id = repo_id
        self._sizes: dict[str, int] = {}  # of every file on the hub, by name
        self._failure: Exception | None = None  # why the hub could not list them
        try:
            info = hf.model_info(repo_id, timeout=_TIMEOUT_S)
            tree = hf.list_repo_tree(repo_id, revision=info.sha, recursive=True)
            self._sizes = {file.path: file.size for file in tree if isinstance(file, hf.RepoFile)}
        except Exception as error:  # the client also passes on its HTTP library's exceptions
            self._failure = error
            self._folder = self._cached_folder(error)
        else:
            self._check_format(info)
            # Asking by branch, not by commit, is what records the revision for offline use.
            self._folder = self._fetch("config.json", revision=None).parent
            self._fetch_all(self._matching(_CONFIG_FILES))

    def plan_json(self, options: _core.EngineOptions) -> str:
        if self._missing_weights():
            return self._estimate(options)
        return _core.plan_json(self._folder, options)

    def download(self, options: _core.EngineOptions) -> Path:
        """Fetches what running the model needs, once memory and disk are known to suffice."""

        def check_fits() -> None:
            plan = json.loads(self._estimate(options))
            if not plan["fits"]:
                raise PlanError(plan["warnings"][-1])

        return self._download(check_fits, _TEXT_FILES)

    def download_to_convert(self) -> Path:
        """The same with no regard to memory, and with the small files that other engines need."""

        def check_readable() -> None:
            with suppress(PlanError):
                self._estimate(_core.EngineOptions())

        return self._download(check_readable, _TEXT_FILES + _OTHER_ENGINES_FILES)

    def _download(self, check: Callable[[], object], small_files: Iterable[str]) -> Path:
        weights = self._missing_weights()
        if weights:
            if self._failure is not None:
                raise self._download_error(self._failure)
            check()
            self._check_disk(weights)
        self._fetch_all(self._matching(small_files) + weights)
        return self._folder

    def _cached_folder(self, failure: Exception) -> Path:
        try:
            config = hf.hf_hub_download(self._id, "config.json", local_files_only=True)
        except (OSError, hf_errors.HFValidationError):
            raise self._download_error(failure) from failure
        return Path(config).parent

    def _check_format(self, info: hf.ModelInfo) -> None:
        if not _weight_files(self._sizes):
            if not self._matching(["*.gguf"]):
                raise CheckpointError(f"{self._id} has no .safetensors files")
            base = info.card_data.get("base_model") if info.card_data else None
            original = base[0] if base and isinstance(base, list) else base
            raise CheckpointError(
                f"{self._id} holds GGUF files, which sluice does not read. Download "
                f"{original or 'the safetensors release that they were made from'} instead, and "
                "add --quantize w8a8 for 8-bit weights"
            )
        if "config.json" not in self._sizes:
            raise CheckpointError(f"{self._id} has no config.json")

    def _missing_weights(self) -> list[str]:
        names = _weight_files(self._sizes or os.listdir(self._folder)) or ["model.safetensors"]
        if names[0].endswith(".index.json"):
            names = self._shards(names[0])
        return [name for name in names if not (self._folder / name).exists()]

    def _shards(self, index: str) -> list[str]:
        weight_map = read_json_object(self._fetch(index, self._folder.name)).get("weight_map")
        if not isinstance(weight_map, dict):
            raise CheckpointError(f"{self._id}: {index} has no weight_map")
        names = sorted(set(map(str, weight_map.values())))
        for name in names:
            if self._failure is None and name not in self._sizes:
                raise CheckpointError(f"{self._id} lacks the shard {name}, which {index} names")
        return names

    def _estimate(self, options: _core.EngineOptions) -> str:
        """Plans from a copy of the configs, since the cache may hold some shards but not all."""
        with tempfile.TemporaryDirectory() as configs:
            for pattern in _CONFIG_FILES:
                for path in self._folder.glob(pattern):
                    shutil.copy(path, configs)
            try:
                return _core.plan_json(Path(configs), options)
            except Error as error:
                raise type(error)(str(error).replace(configs, self._id)) from None

    def _check_disk(self, names: Iterable[str]) -> None:
        needed = sum(self._sizes[name] for name in names)
        free = shutil.disk_usage(self._folder).free
        if needed > free:
            raise PlanError(
                f"{self._id} needs {format_bytes(needed)} of disk, {format_bytes(needed - free)} "
                f"more than is free in {hf.constants.HF_HUB_CACHE}. Free that much, point "
                f"HF_HUB_CACHE at a larger disk, or choose a model of up to {format_bytes(free)}: "
                f"about {format_parameters(free / 2)} parameters in BF16, twice that in W8A8"
            )

    def _matching(self, patterns: Iterable[str]) -> list[str]:
        return [name for pattern in patterns for name in fnmatch.filter(self._sizes, pattern)]

    def _fetch_all(self, names: Iterable[str]) -> None:
        # One at a time on this thread, where Ctrl-C can stop it.
        for name in names:
            self._fetch(name, revision=self._folder.name)

    def _fetch(self, name: str, revision: str | None) -> Path:
        try:
            return Path(hf.hf_hub_download(self._id, name, revision=revision))
        except Exception as error:
            raise self._download_error(error) from error

    def _download_error(self, cause: Exception) -> CheckpointError:
        match cause:
            case hf_errors.GatedRepoError():
                reason = "it is gated; accept its terms on huggingface.co and run `hf auth login`"
            case hf_errors.RepositoryNotFoundError() | hf_errors.HFValidationError():
                reason = "no folder or hub model has that name (`hf auth login` if it is private)"
            case hf_errors.OfflineModeIsEnabled():
                reason = "it is not in the cache, and HF_HUB_OFFLINE is set"
            case hf_errors.HfHubHTTPError(response=response):
                reason = f"the hub answered {response.status_code} {response.reason_phrase}"
            case _:
                reason = " ".join(str(cause).split()) or type(cause).__name__
        return CheckpointError(f"cannot download {self._id}: {reason}")


def _weight_files(names: Iterable[str]) -> list[str]:
    """The indexes of shards or, if there is none, the shards themselves."""
    top_level = sorted(name for name in names if "/" not in name)
    matches = (fnmatch.filter(top_level, pattern) for pattern in _WEIGHT_FILES)
    return next(filter(None, matches), [])
