"""One of the GGUF models of a repository."""

import fnmatch
import os
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath
from typing import NoReturn

from sluice import _core
from sluice.errors import CheckpointError, PlanError
from sluice.gguf_files import choose_gguf
from sluice.hub.repository import Repository, check_fits

_MAX_HEADER_BYTES = 100_000_000


class GgufModel:
    def __init__(self, repository: Repository, choice: str | None) -> None:
        self._repository = repository
        sizes = {name: repository.size(name) for name in repository.names()}
        try:
            self._parts = choose_gguf(repository.id, sizes, choice)
        except CheckpointError:
            if choice is not None:
                repository.require_online()  # the hub may have what the cache lacks
            raise
        self.path = repository.folder / self._parts[0]

    def plan_json(self, options: _core.EngineOptions) -> str:
        self._repository.verify(self._parts)
        if self._repository.missing(self._parts):
            return self._estimate(options)
        return _core.plan_json(self.path, options)

    def download(self, options: _core.EngineOptions) -> Path:
        """Fetches the model's parts, once memory and disk are known to suffice."""
        files = self._parts + ([] if options.language_model_only else self._tower())
        self._repository.download(files, [], lambda: check_fits(self._estimate(options)))
        return self.path

    def download_to_convert(self) -> NoReturn:
        raise PlanError(
            f"{self._repository.id} is a GGUF, which runs as it is; only a safetensors checkpoint "
            "can be converted"
        )

    def _tower(self) -> list[str]:
        """The first mmproj file where the core will look. By name, BF16 and F16 come first."""
        own = PurePosixPath(self._parts[0]).parent
        names = sorted(
            map(PurePosixPath, fnmatch.filter(self._repository.names(), "*mmproj*.gguf"))
        )
        return [
            str(name) for folder in (own, own.parent) for name in names if name.parent == folder
        ][:1]

    def _estimate(self, options: _core.EngineOptions) -> str:
        """Plans from the headers alone."""
        self._repository.require_online()
        with self._repository.scratch_folder() as folder:
            headers = [folder / Path(name).name for name in self._parts]
            for name, header in zip(self._parts, headers, strict=True):
                self._fetch_header(name, header)
            return _core.plan_json(headers[0], options)

    def _fetch_header(self, name: str, path: Path) -> None:
        """A header does not state its length, so it is tried each time that it has doubled."""
        pieces = self._repository.stream(name, _MAX_HEADER_BYTES)
        with closing(pieces), path.open("wb", buffering=0) as file:
            tried = 0
            for piece in pieces:
                file.write(piece)
                if file.tell() > _MAX_HEADER_BYTES:
                    break
                if file.tell() > 2 * tried:
                    tried = file.tell()
                    with suppress(CheckpointError):
                        _core.gguf_header_bytes(path)
                        break
        os.truncate(path, _core.gguf_header_bytes(path))
