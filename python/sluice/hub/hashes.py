"""Checks downloaded files against the hub's SHA-256, once for as long as they stay unchanged."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hf

from sluice.errors import CheckpointError

_SHA256 = re.compile(r"[0-9a-f]{64}")


def expected_hash(path: Path, listed: hf.RepoFile | None) -> str | None:
    """From the hub's listing, or else from the name of the blob that the cache links to."""
    from_listing = listed.lfs.sha256 if listed and listed.lfs else ""
    from_cache = path.readlink().name if path.is_symlink() else ""
    return next(filter(_SHA256.fullmatch, (from_listing, from_cache)), None)


def has_hash(path: Path, sha256: str) -> bool:
    status = path.stat()
    identity = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    receipt = Path(hf.constants.HF_ASSETS_CACHE, "sluice", "verified", sha256)
    with suppress(OSError):
        if receipt.read_bytes() == identity.encode():
            return True
    try:
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
                return False
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    with suppress(OSError):  # without a receipt, the next start only hashes it again
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.write_bytes(identity.encode())
    return True
