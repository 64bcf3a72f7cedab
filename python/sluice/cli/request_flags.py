"""How requests are read, which `serve` and `run-batch` are both told."""

import os
from pathlib import Path
from typing import Any

from sluice.cli.flags import JSON_OBJECT, FlagGroup
from sluice.cli.values import parse_strings
from sluice.errors import PlanError
from sluice.files import read_text
from sluice.multimodal.sources import MediaAccess

CHAT_FLAGS = FlagGroup(
    "Chat",
    {
        "chat_template": (str, "A Jinja file, or its text, to use instead of the checkpoint's."),
        "default_chat_template_kwargs": (JSON_OBJECT, "Variables for the template."),
        "thinking": (bool, "Whether the model reasons first, unless a request says."),
        "allowed_local_media_path": (Path, "A folder whose images requests may name."),
        "allowed_media_domains": (list[str], "The hosts from which images may be fetched."),
    },
)


def template_variables(flags: dict[str, Any]) -> dict[str, Any]:
    thinking = {"enable_thinking": flags["thinking"]} if "thinking" in flags else {}
    return {**flags.get("default_chat_template_kwargs", {}), **thinking}


def template_source(flags: dict[str, Any]) -> str | None:
    given: str | None = flags.get("chat_template")
    if given is None or ("{" in given and not os.path.exists(given)):
        return given
    return read_text(Path(given))


def media_access(flags: dict[str, Any]) -> MediaAccess:
    folder = flags.get("allowed_local_media_path")
    if folder is not None and not folder.is_dir():
        raise PlanError(f"--allowed-local-media-path: {folder} is not a folder")
    domains = [domain.lower() for domain in strings(flags, "allowed_media_domains", [])]
    for domain in domains:
        if "/" in domain or "*" in domain or domain.count(":") == 1:
            raise PlanError(f"--allowed-media-domains: {domain!r} is not a name like example.com")
    return MediaAccess(folder and folder.resolve(), domains)


def strings(flags: dict[str, Any], name: str, default: list[str]) -> list[str]:
    try:
        return [item for text in flags.get(name, default) for item in parse_strings(text)]
    except ValueError as error:
        raise PlanError(f"--{name.replace('_', '-')}: {error}") from None
