"""The values of flags, in the forms that vLLM takes. A bad one is a ValueError."""

import json
import re
from decimal import Decimal
from typing import Any

_SUFFIXED = re.compile(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])")


def parse_count(text: str) -> int:
    """32k is 32,000, and 32K is 32,768."""
    if match := _SUFFIXED.fullmatch(text.strip()):
        number, suffix = match[1] or match[3], match[2] or match[4]
        base = 1000 if suffix.islower() else 1024
        return int(Decimal(number) * base ** ("kmgt".index(suffix.lower()) + 1))
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a number such as 4096, 25.6k or 32K") from None


def parse_length(text: str) -> int | None:
    """None leaves the choice to the plan."""
    return None if text.strip().lower() in ("auto", "-1") else parse_count(text)


def parse_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it must be a JSON object: {error}") from None
    if not isinstance(value, dict):
        raise ValueError("it must be a JSON object")
    return value


def parse_member(text: str) -> Any:
    """The value of a dotted key: JSON, a count, or else the text itself."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return parse_count(text) if _SUFFIXED.fullmatch(text) else text


def parse_strings(text: str) -> list[str]:
    """A JSON list, or items with commas between them."""
    if not text.lstrip().startswith("["):
        return [item.strip() for item in text.split(",") if item.strip()]
    items = parse_member(text)
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ValueError(f"{text!r} is not a JSON list of strings")
    return items
