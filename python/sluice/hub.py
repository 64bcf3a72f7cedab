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
from sluice.hub_hashes import expected_hash, has_hash
from sluice.progress import loading_bar
from sluice.text.tokenizer_config import TEMPLATE_FILES
from sluice.units import format_bytes, format_parameters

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
    *TEMPLATE_FILES.values(),
)
_OTHER_ENGINES_FILES = (
    "*processor_config.json",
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
_TIMEOUT_S = 10


class HubModel:
    """A revision as the hub has it now or, if the hub does not answer, as it is cached."""

    def __init__(self, repo_id: str, revision: str | None = None) -> None:
        self._id = repo_id
        self._revision = revision or hf.constants.DEFAULT_REVISION
        self._files: dict[str, hf.RepoFile] = {}  # every file on the hub, by name
        self._failure: Exception | None = None  # why the hub could not list them
        try:
            info = hf.model_info(repo_id, revision=revision, timeout=_TIMEOUT_S)
            tree = hf.list_repo_tree(repo_id, revision=info.sha, recursive=True)
            self._files = {file.path: file for file in tree if isinstance(file, hf.RepoFile)}
        except Exception as error:  # the client also passes on its HTTP library's exceptions
            self._failure = error
            self.folder = self._cached_folder(error)
        else:
            self._check_format(info)
            # Asking by branch would point the cache's ref at a commit that has no weights yet.
            self.folder = self._fetch("config.json", info.sha).parent
            self._fetch_all(self._matching(_CONFIG_FILES))
            if not self._ref.exists():
                self._record_ref()

    def plan_json(self, options: _core.EngineOptions) -> str:
        weights = self._weights(_SIDE_FILES)
        self._verify(weights)
        if self._missing(weights):
            return self._estimate(options)
        return _core.plan_json(self.folder, options)

    def download(self, options: _core.EngineOptions) -> Path:
        """Fetches what running the model needs, once memory and disk are known to suffice."""

        def check_fits() -> None:
            plan = json.loads(self._estimate(options))
            if not plan["fits"]:
                raise PlanError(plan["warnings"][-1])

        return self._download(check_fits, _TEXT_FILES, _SIDE_FILES)

    def download_to_convert(self) -> Path:
        """The same with no regard to memory, and with the small files that other engines need."""

        def check_readable() -> None:
            with suppress(PlanError):
                self._estimate(_core.EngineOptions())

        return self._download(
            check_readable, _TEXT_FILES + _OTHER_ENGINES_FILES, _SIDE_FILES + _TOWER_FILES
        )

    def _download(
        self, check: Callable[[], object], small_files: Iterable[str], side_files: Iterable[str]
    ) -> Path:
        weights = self._weights(side_files)
        self._verify(weights)
        missing = self._missing(weights)
        if missing:
            if self._failure is not None:
                raise self._download_error(self._failure)
            check()
            self._check_disk(missing)
        self._fetch_all(self._matching(small_files))
        for name in missing:
            self._fetch_weights(name)
        if self._failure is None:
            self._record_ref()
        return self.folder

    @property
    def _ref(self) -> Path:
        """The cache's note of which commit the revision means offline."""
        return self.folder.parents[1] / "refs" / self._revision

    def _record_ref(self) -> None:
        if self._revision != self.folder.name:
            with suppress(OSError, Error):  # the cache may be read-only
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                _core.replace_file(self._ref, self.folder.name)

    def _cached_folder(self, failure: Exception) -> Path:
        try:
            config = hf.hf_hub_download(
                self._id, "config.json", revision=self._revision, local_files_only=True
            )
        except (OSError, hf_errors.HFValidationError):
            raise self._download_error(failure) from failure
        return Path(config).parent

    def _check_format(self, info: hf.ModelInfo) -> None:
        if not _weight_files(self._files):
            if not self._matching(["*.gguf"]):
                raise CheckpointError(f"{self._id} has no .safetensors files")
            base = info.card_data.get("base_model") if info.card_data else None
            original = base[0] if base and isinstance(base, list) else base
            raise CheckpointError(
                f"{self._id} holds GGUF files, which sluice does not read. Download "
                f"{original or 'the safetensors release that they were made from'} instead, and "
                "add --quantize w8a8 for 8-bit weights"
            )
        if "config.json" not in self._files:
            raise CheckpointError(f"{self._id} has no config.json")

    def _weights(self, side_files: Iterable[str]) -> list[str]:
        available = list(self._files) or os.listdir(self.folder)
        names = _weight_files(available) or ["model.safetensors"]
        if names[0].endswith(".index.json"):
            names = self._shards(names[0], available)
        beside = [name for pattern in side_files for name in fnmatch.filter(available, pattern)]
        return list(dict.fromkeys(names + [name for name in beside if "/" not in name]))

    def _missing(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).exists()]

    def _shards(self, index: str, available: list[str]) -> list[str]:
        weight_map = read_json_object(self._fetch(index, self.folder.name)).get("weight_map")
        if not isinstance(weight_map, dict):
            raise CheckpointError(f"{self._id}: {index} has no weight_map")
        names = sorted(set(map(str, weight_map.values())))
        if "model.safetensors" in available and set(names).isdisjoint(available):
            return ["model.safetensors"]  # the shards were merged, and their index left behind
        for name in names:
            if self._failure is None and name not in self._files:
                raise CheckpointError(f"{self._id} lacks the shard {name}, which {index} names")
        return names

    def _estimate(self, options: _core.EngineOptions) -> str:
        """Plans from a copy of the configs, since the cache may hold some shards but not all."""
        with tempfile.TemporaryDirectory() as configs:
            for pattern in _CONFIG_FILES:
                for path in self.folder.glob(pattern):
                    shutil.copy(path, configs)
            try:
                return _core.plan_json(Path(configs), options)
            except Error as error:
                raise type(error)(str(error).replace(configs, self._id)) from None

    def _check_disk(self, names: Iterable[str]) -> None:
        needed = sum(self._files[name].size for name in names if not self._is_cached(name))
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            raise PlanError(
                f"{self._id} needs {format_bytes(needed)} of disk, {format_bytes(needed - free)} "
                f"more than is free in {hf.constants.HF_HUB_CACHE}. Free that much, point "
                f"HF_HUB_CACHE at a larger disk, or choose a model of up to {format_bytes(free)}: "
                f"about {format_parameters(free / 2)} parameters in BF16, twice that in W8A8"
            )

    def _is_cached(self, name: str) -> bool:
        """A file that another revision has too is only linked to."""
        try:
            info = hf.hf_hub_download(self._id, name, revision=self.folder.name, dry_run=True)
        except Exception:  # the download will say what is wrong
            return False
        return info.is_cached

    def _is_intact(self, name: str) -> bool:
        path = self.folder / name
        expected = expected_hash(path, self._files.get(name))
        return expected is None or has_hash(path, expected)

    def _verify(self, names: Iterable[str]) -> None:
        """Checks those of the files that are in the cache."""
        paths = {name: self.folder / name for name in names if (self.folder / name).exists()}
        total, done = sum(path.stat().st_size for path in paths.values()), 0
        with loading_bar("Verifying") as progress:
            for name, path in paths.items():
                progress(done, total)
                if not self._is_intact(name):
                    raise CheckpointError(
                        f"{name} of {self._id} is damaged in the cache: its SHA-256 differs from "
                        f"the hub's hash. Delete {path.resolve()} to download it again"
                    )
                done += path.stat().st_size

    def _fetch_weights(self, name: str) -> None:
        was_cached = self._is_cached(name)
        path = self._fetch(name, self.folder.name)
        if was_cached:
            self._verify([name])
        elif not self._is_intact(name):
            path.resolve().unlink()
            path.unlink(missing_ok=True)
            raise CheckpointError(
                f"{name} of {self._id} arrived damaged: its SHA-256 differs from the hub's hash. "
                "It was discarded, so try again"
            )

    def _matching(self, patterns: Iterable[str]) -> list[str]:
        return [name for pattern in patterns for name in fnmatch.filter(self._files, pattern)]

    def _fetch_all(self, names: Iterable[str]) -> None:
        # One at a time on this thread, where Ctrl-C can stop it.
        for name in names:
            self._fetch(name, revision=self.folder.name)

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
            case hf_errors.RevisionNotFoundError():
                reason = f"it has no revision {self._revision!r}"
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
