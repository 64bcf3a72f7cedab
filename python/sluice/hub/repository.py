"""The files of one revision of a repository: listing, downloading and verifying them."""

import fnmatch
import json
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import errors as hf_errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from sluice import _core
from sluice.errors import CheckpointError, Error, PlanError
from sluice.hub.hashes import expected_hash, has_hash
from sluice.progress import loading_bar
from sluice.units import format_bytes, format_parameters

_TIMEOUT_S = 10


class Repository:
    """A revision as the hub has it now or, if the hub does not answer, as it is cached."""

    def __init__(self, repo_id: str, revision: str | None = None) -> None:
        self.id = repo_id
        self._revision = revision or hf.constants.DEFAULT_REVISION
        self._files: dict[str, hf.RepoFile] = {}  # every file on the hub, by name
        self._failure: Exception | None = None  # why the hub could not list them
        self._cache = Path(hf.constants.HF_HUB_CACHE)
        try:
            self._cache /= repo_folder_name(repo_id=repo_id, repo_type="model")
            commit = str(hf.model_info(repo_id, revision=revision, timeout=_TIMEOUT_S).sha)
            tree = hf.list_repo_tree(repo_id, revision=commit, recursive=True)
            self._files = {file.path: file for file in tree if isinstance(file, hf.RepoFile)}
        except Exception as error:  # the client also passes on its HTTP library's exceptions
            self._failure = error
            commit = self._ref.read_text() if self._ref.is_file() else self._revision
        # Files are asked for by commit. By branch, the client would point the cache's ref at a
        # commit that has no weights yet.
        self.folder = self._cache / "snapshots" / commit
        if not self.folder.is_dir():
            self.require_online()

    @property
    def is_online(self) -> bool:
        return self._failure is None

    def require_online(self) -> None:
        if self._failure is not None:
            raise self._download_error(self._failure) from self._failure

    def names(self) -> list[str]:
        if self.is_online:
            return list(self._files)
        cached = filter(Path.is_file, self.folder.rglob("*"))
        return [path.relative_to(self.folder).as_posix() for path in cached]

    def size(self, name: str) -> int:
        return self._files[name].size if self.is_online else (self.folder / name).stat().st_size

    def missing(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).exists()]

    def fetch(self, name: str) -> Path:
        try:
            return Path(hf.hf_hub_download(self.id, name, revision=self.folder.name))
        except Exception as error:
            raise self._download_error(error) from error

    def fetch_matching(self, patterns: Iterable[str]) -> None:
        # One at a time on this thread, where Ctrl-C can stop it.
        for pattern in patterns:
            for name in fnmatch.filter(self._files, pattern):
                self.fetch(name)

    def stream(self, name: str, limit: int) -> Generator[bytes, None, None]:
        """The start of a file, in pieces and past the cache."""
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

    def download(
        self, weights: Sequence[str], small_files: Iterable[str], check: Callable[[], object]
    ) -> None:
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

    def record_ref(self, *, replace: bool = True) -> None:
        """Makes this the commit that the revision means offline."""
        is_wanted = self.is_online and (replace or not self._ref.exists())
        if is_wanted and self._revision != self.folder.name:
            with suppress(OSError, Error):  # the cache may be read-only
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                _core.replace_file(self._ref, self.folder.name)

    def verify(self, names: Iterable[str]) -> None:
        """Checks those of the files that are in the cache."""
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

    def _check_disk(self, names: Iterable[str]) -> None:
        needed = sum(self._files[name].size for name in names if not self._is_cached(name))
        free = shutil.disk_usage(next(filter(Path.exists, self.folder.parents))).free
        if needed > free:
            raise PlanError(
                f"{self.id} needs {format_bytes(needed)} of disk, {format_bytes(needed - free)} "
                f"more than is free in {hf.constants.HF_HUB_CACHE}. Free that much, point "
                f"HF_HUB_CACHE at a larger disk, or choose a model of up to {format_bytes(free)}: "
                f"about {format_parameters(free / 2)} parameters in BF16, twice that in W8A8"
            )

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
        return CheckpointError(f"cannot download {self.id}: {reason}")


def check_fits(plan_json: str) -> None:
    plan = json.loads(plan_json)
    if not plan["fits"]:
        raise PlanError(plan["warnings"][-1])
