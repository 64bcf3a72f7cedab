"""The settings that a checkpoint keeps beside tokenizer.json."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sluice.errors import CheckpointError
from sluice.files import read_json_object, read_text

# Files that replace the templates in tokenizer_config.json, by the name of the template.
TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


@dataclass(frozen=True)
class TokenizerConfig:
    """tokenizer_config.json and its companions, with the precedence that transformers gives."""

    path: Path  # of the model
    settings: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        settings = _read_if_present(folder / "tokenizer_config.json")
        if "added_tokens_decoder" not in settings:  # the mark of an older save
            settings |= _read_if_present(folder / "special_tokens_map.json")
        return cls(folder, settings)

    def special_tokens(self) -> dict[str, str]:
        """The text of `eos_token`, `bos_token` and the like."""
        named = {name: value for name, value in self.settings.items() if name.endswith("_token")}
        if isinstance(extra := self.settings.get("extra_special_tokens"), dict):
            named |= extra
        contents = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in named.items()
        }
        return {name: text for name, text in contents.items() if isinstance(text, str)}

    def eos_token_ids(self) -> list[int]:
        """Those that the model's own configs name. The core checks these files."""
        config = _read_if_present(self.path / "config.json")
        generation = _read_if_present(self.path / "generation_config.json")
        found: list[object] = []
        for section in (config, config.get("text_config"), generation):
            value = section.get("eos_token_id") if isinstance(section, dict) else None
            found += value if isinstance(value, list) else [value]
        return [token for token in found if type(token) is int]

    def chat_templates(self) -> dict[str, str]:
        """The source of each chat template, by name."""
        paths = {name: self.path / file for name, file in TEMPLATE_FILES.items()}
        from_files = {name: read_text(p) for name, p in paths.items() if os.path.lexists(p)}
        if from_files:
            return from_files
        if self.settings.get("chat_template"):
            return _embedded_templates(self.settings, self.path / "tokenizer_config.json")
        processor_file = self.path / "chat_template.json"  # where older processors save it
        return _embedded_templates(_read_if_present(processor_file), processor_file)


@dataclass(frozen=True)
class GgufTokenizerConfig(TokenizerConfig):
    """The same settings, from a GGUF file."""

    end_tokens: list[int]

    def eos_token_ids(self) -> list[int]:
        return self.end_tokens

    def chat_templates(self) -> dict[str, str]:
        return _embedded_templates(self.settings, self.path)


def _embedded_templates(settings: dict[str, Any], file: Path) -> dict[str, str]:
    match settings.get("chat_template"):
        case None:
            return {}
        case str(source):
            return {"default": source}
        case list(entries) if all(map(_is_named_template, entries)):
            return {entry["name"]: entry["template"] for entry in entries}
    raise CheckpointError(
        f"{file}: chat_template must be a string, or a list of objects with a name and a template"
    )


def _is_named_template(entry: object) -> bool:
    return isinstance(entry, dict) and all(
        isinstance(entry.get(key), str) for key in ("name", "template")
    )


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_json_object(path) if os.path.lexists(path) else {}
