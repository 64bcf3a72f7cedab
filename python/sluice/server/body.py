"""Turns the bytes of a request into JSON that is safe to pass on."""

import json
import math
from collections.abc import Mapping
from typing import Any

from sluice.server import limits
from sluice.server.errors import ApiError, invalid
from sluice.server.inputs import Json

_TOO_DEEP = f"JSON may be nested at most {limits.JSON_DEPTH} deep"


def check_headers(headers: Mapping[str, str]) -> None:
    # A web page can post forms and plain text without a preflight.
    media_type = headers.get("content-type", "application/json").partition(";")[0].strip().lower()
    if media_type != "application/json":
        raise ApiError("Content-Type must be application/json", status=415)
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError("Content-Encoding is not supported; send the body as it is", status=415)
    check_size(int(headers.get("content-length", 0)))


def check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise ApiError(f"the body is larger than {limits.BODY_BYTES} bytes", status=413)


def parse_json(body: bytearray) -> Json:
    """An object in which every number is finite and every string is valid Unicode."""
    if sum(map(body.count, b",[{")) > limits.JSON_VALUES:
        raise ApiError(
            f"the body has more than {limits.JSON_VALUES} commas and brackets", status=413
        )
    try:
        value = json.loads(body.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ApiError(f"the body is not UTF-8 at byte {error.start}") from None
    except RecursionError:
        raise ApiError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    except ValueError:
        raise ApiError("the body has an integer with too many digits") from None
    if not isinstance(value, dict):
        raise ApiError("the body must be a JSON object")
    _check(value, [])
    return value


def field_name(path: list[str | int]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".") or "body"


def _check(container: Json | list[Any], path: list[str | int]) -> None:
    if len(path) >= limits.JSON_DEPTH:
        raise invalid(field_name(path[:4]), _TOO_DEEP)
    if isinstance(container, dict) and not all(map(_is_unicode, container)):
        raise invalid(field_name(path), "a key has half of a surrogate pair")
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(value, str):
            if not _is_unicode(value):
                raise invalid(field_name([*path, key]), "the text has half of a surrogate pair")
        elif isinstance(value, float):
            if not math.isfinite(value):
                raise invalid(field_name([*path, key]), "a number must be finite")
        elif value and not isinstance(value, int):
            _check(value, [*path, key])


def _is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
