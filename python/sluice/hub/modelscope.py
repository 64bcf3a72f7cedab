"""A repository on ModelScope, through its own client and in that client's cache."""

from collections.abc import Generator, Iterable
from pathlib import Path

import modelscope_hub as ms

from sluice.hub.hashes import has_hash
from sluice.hub.repository import Repository

_PIECE_BYTES = 1 << 16


class ModelScopeRepository(Repository):
    """The cache is by branch, so a file that differs from the hub's hash is fetched again."""

    _cache_variable = "MODELSCOPE_CACHE"

    def __init__(self, repo_id: str, revision: str | None = None) -> None:
        self.id = repo_id
        self._revision = revision or "master"
        self._api = ms.HubApi()
        files: list[ms.FileInfo] = []
        try:
            files = self._api.list_repo_files(repo_id, "model", revision=self._revision)
        except Exception as error:  # the client also passes on its HTTP library's exceptions
            self._failure = error
        self._sizes = {file.path: file.size for file in files if not file.is_dir}
        self._hashes = {file.path: file.sha256 for file in files}
        try:
            self.folder = self._api.download_repo(
                repo_id,
                "model",
                revision=self._revision,
                ignore_patterns=["*"],
                local_files_only=not self.is_online,
            )
        except Exception as error:
            raise self._download_error(self._failure or error) from error

    def missing(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self._is_current(name)]

    def fetch(self, name: str) -> Path:
        if self._is_current(name):
            return self.folder / name
        self.require_online()
        try:
            return self._api.download_file(
                self.id, "model", name, revision=self._revision, expected_sha256=self._hashes[name]
            )
        except Exception as error:
            raise self._download_error(error) from error

    def stream(self, name: str, limit: int) -> Generator[bytes, None, None]:
        headers = {"Range": f"bytes=0-{limit - 1}"}
        try:
            with self._api.legacy.download_stream(
                self.id, "model", name, self._revision, headers
            ) as response:
                yield from response.iter_content(_PIECE_BYTES)
        except Exception as error:
            raise self._download_error(error) from error

    def _is_current(self, name: str) -> bool:
        path, sha256 = self.folder / name, self._hashes.get(name)
        return path.exists() and (not sha256 or has_hash(path, sha256))

    def _reason(self, cause: Exception) -> str | None:
        if isinstance(cause, ms.NotExistError):
            return f"ModelScope has no such model or revision ({self._revision!r})"
        if isinstance(cause, ms.AuthenticationError | ms.PermissionDeniedError):
            return "ModelScope refuses it; set MODELSCOPE_API_TOKEN"
        return None
