"""A repository on the Hugging Face hub, in the cache that its other clients share."""

from collections.abc import Generator, Iterable
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import errors as hf_errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from sluice import _core
from sluice.errors import CheckpointError, Error
from sluice.hub.hashes import expected_hash, has_hash
from sluice.hub.repository import Repository
from sluice.progress import loading_bar

_TIMEOUT_S = 10


class HuggingFaceRepository(Repository):
    _cache_variable = "HF_HUB_CACHE"

    def __init__(self, repo_id: str, revision: str | None = None) -> None:
        self.id = repo_id
        self._revision = revision or hf.constants.DEFAULT_REVISION
        self._files: dict[str, hf.RepoFile] = {}  # every file on the hub, by name
        self._cache = Path(hf.constants.HF_HUB_CACHE)
        try:
            self._cache /= repo_folder_name(repo_id=repo_id, repo_type="model")
            commit = str(hf.model_info(repo_id, revision=revision, timeout=_TIMEOUT_S).sha)
            tree = hf.list_repo_tree(repo_id, revision=commit, recursive=True)
            self._files = {file.path: file for file in tree if isinstance(file, hf.RepoFile)}
        except Exception as error:  # the client also passes on its HTTP library's exceptions
            self._failure = error
            commit = self._ref.read_text() if self._ref.is_file() else self._revision
        self._sizes = {name: file.size for name, file in self._files.items()}
        # Files are asked for by commit. By branch, the client would point the cache's ref at a
        # commit that has no weights yet.
        self.folder = self._cache / "snapshots" / commit
        if not self.folder.is_dir():
            self.require_online()

    def fetch(self, name: str) -> Path:
        try:
            return Path(hf.hf_hub_download(self.id, name, revision=self.folder.name))
        except Exception as error:
            raise self._download_error(error) from error

    def stream(self, name: str, limit: int) -> Generator[bytes, None, None]:
        url = hf.hf_hub_url(self.id, name, revision=self.folder.name)
        headers = build_hf_headers() | {"Range": f"bytes=0-{limit - 1}"}
        try:
            with hf.get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_S
            ) as response:
                hf.hf_raise_for_status(response)
                yield from response.iter_bytes()
        except Exception as error:
            raise self._download_error(error) from error

    def record_ref(self, *, replace: bool = True) -> None:
        is_wanted = self.is_online and (replace or not self._ref.exists())
        if is_wanted and self._revision != self.folder.name:
            with suppress(OSError, Error):  # the cache may be read-only
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                _core.replace_file(self._ref, self.folder.name)

    def verify(self, names: Iterable[str]) -> None:
        paths = {name: self.folder / name for name in names if (self.folder / name).exists()}
        total, done = sum(path.stat().st_size for path in paths.values()), 0
        with loading_bar("Verifying") as progress:
            for name, path in paths.items():
                progress(done, total)
                if not self._is_intact(name):
                    raise CheckpointError(
                        f"{name} of {self.id} is damaged in the cache: its SHA-256 differs from "
                        f"the hub's hash. Delete {path.resolve()} to download it again"
                    )
                done += path.stat().st_size

    def _fetch_weights(self, name: str) -> None:
        was_cached = self._is_cached(name)
        path = self.fetch(name)
        if was_cached:
            self.verify([name])
        elif not self._is_intact(name):
            path.resolve().unlink()
            path.unlink(missing_ok=True)
            raise CheckpointError(
                f"{name} of {self.id} arrived damaged: its SHA-256 differs from the hub's hash. "
                "It was discarded, so try again"
            )

    @property
    def _ref(self) -> Path:
        return self._cache / "refs" / self._revision

    def _is_cached(self, name: str) -> bool:
        """A file that another revision has too is only linked to."""
        try:
            info = hf.hf_hub_download(self.id, name, revision=self.folder.name, dry_run=True)
        except Exception:  # the download will say what is wrong
            return False
        return info.is_cached

    def _is_intact(self, name: str) -> bool:
        path = self.folder / name
        expected = expected_hash(path, self._files.get(name))
        return expected is None or has_hash(path, expected)

    def _reason(self, cause: Exception) -> str | None:
        match cause:
            case hf_errors.GatedRepoError():
                return "it is gated; accept its terms on huggingface.co and run `hf auth login`"
            case hf_errors.RepositoryNotFoundError() | hf_errors.HFValidationError():
                return "no folder or hub model has that name (`hf auth login` if it is private)"
            case hf_errors.RevisionNotFoundError():
                return f"it has no revision {self._revision!r}"
            case hf_errors.OfflineModeIsEnabled():
                return "it is not in the cache, and HF_HUB_OFFLINE is set"
            case hf_errors.HfHubHTTPError(response=response):
                return f"the hub answered {response.status_code} {response.reason_phrase}"
        return None
