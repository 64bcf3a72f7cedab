"""The files of one revision of a repository, on any hub."""

import fnmatch
import json
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager
from pathlib import Path

from sluice.errors import CheckpointError, Error, PlanError
from sluice.units import format_bytes, format_parameters

Check = Callable[[], object]


class Repository(ABC):
    """A revision as the hub has it now or, if the hub does not answer, as it is cached."""

    id: str
    folder: Path
    _cache_variable: str
    _sizes: dict[str, int]  # of every file on the hub, by name
    _failure: Exception | None = None  # why the hub could not list them

    @property
    def is_online(self) -> bool:
        return self._failure is None

    def require_online(self) -> None:
        if self._failure is not None:
            raise self._download_error(self._failure) from self._failure

    def names(self) -> list[str]:
        if self.is_online:
            return list(self._sizes)
        cached = filter(Path.is_file, self.folder.rglob("*"))
        return [path.relative_to(self.folder).as_posix() for path in cached]

    def size(self, name: str) -> int:
        return self._sizes[name] if self.is_online else (self.folder / name).stat().st_size

    def missing(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).exists()]

    def fetch_matching(self, patterns: Iterable[str]) -> None:
        # One at a time on this thread, where Ctrl-C can stop it.
        for pattern in patterns:
            for name in fnmatch.filter(self._sizes, pattern):
                self.fetch(name)

    def download(self, weights: Sequence[str], small_files: Iterable[str], check: Check) -> None:
        """`check` may refuse the model before any weights are fetched."""
        self.verify(weights)
        if missing := self.missing(weights):
            self.require_online()
            check()
            self._check_disk(missing)
        self.fetch_matching(small_files)
        for name in missing:
            self._fetch_weights(name)
        self.record_ref()

    @contextmanager
    def scratch_folder(self) -> Generator[Path, None, None]:
        """For copies of its files. Errors about them name the repository instead."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                yield Path(folder)
            except Error as error:
                raise type(error)(str(error).replace(folder, self.id)) from None

    @abstractmethod
    def fetch(self, name: str) -> Path: ...

    @abstractmethod
    def stream(self, name: str, limit: int) -> Generator[bytes, None, None]:
        """The start of a file, in pieces and past the cache."""

    def record_ref(self, *, replace: bool = True) -> None:  # noqa: B027
        """Makes this the commit that the revision means offline, where the cache is by commit."""

    def verify(self, names: Iterable[str]) -> None:  # noqa: B027
        """Refuses cached files that are damaged, unless `missing` counts them."""

    def _fetch_weights(self, name: str) -> None:
        self.fetch(name)

    def _is_cached(self, name: str) -> bool:
        """Whether a missing file can be had without taking disk."""
        return False

    @abstractmethod
    def _reason(self, cause: Exception) -> str | None: ...

    def _download_error(self, cause: Exception) -> CheckpointError:
        reason = self._reason(cause) or " ".join(str(cause).split()) or type(cause).__name__
        return CheckpointError(f"cannot download {self.id}: {reason}")

    def _check_disk(self, names: Iterable[str]) -> None:
        needed = sum(self._sizes[name] for name in names if not self._is_cached(name))
        cache = next(filter(Path.exists, self.folder.parents))
        free = shutil.disk_usage(cache).free
        if needed > free:
            raise PlanError(
                f"{self.id} needs {format_bytes(needed)} of disk, {format_bytes(needed - free)} "
                f"more than is free in {cache}. Free that much, point {self._cache_variable} "
                f"at a larger disk, or choose a model of up to {format_bytes(free)}: "
                f"about {format_parameters(free / 2)} parameters in BF16, twice that in W8A8"
            )


def check_fits(plan_json: str) -> None:
    plan = json.loads(plan_json)
    if not plan["fits"]:
        raise PlanError(plan["warnings"][-1])
