"""Reads small files, with errors that name the file, and keeps inputs from being overwritten."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sluice.errors import CheckpointError, Error


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text: {error}") from error


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return value


def refuse_to_overwrite(out: Path, inputs: Iterable[Path]) -> None:
    """Raises if `out` is one of `inputs`, under any spelling or through any link."""
    target = Path(os.path.realpath(out))
    for path in inputs:
        if target.exists() and path.exists() and target.samefile(path):
            raise Error(f"cannot write {out}: it would overwrite the input {path}")
