"""Reads the command line of `sluice serve`, which may be one that was written for vLLM."""

import json
from pathlib import Path
from typing import Any

from sluice.cli import vllm_catalog
from sluice.cli.argument_parser import (
    ArgumentParser,
    CommandLine,
    Flag,
    FlagSpec,
    FlexibleCommand,
    Nargs,
)
from sluice.errors import PlanError
from sluice.files import read_text

VLLM_FLAGS = "sluice.vllm_flags"  # the key in the context's `meta` of those that only vLLM has

_LISTS = (
    "--served-model-name",
    "--api-key",
    "--allowed-origins",
    "--allowed-hosts",
    "--allowed-methods",
    "--allowed-headers",
    "--allowed-media-domains",
)


class ServeCommand(FlexibleCommand):
    def read(self, context: Any, words: list[str]) -> CommandLine:
        own = self.specs() | {name: FlagSpec(name, Nargs.SEVERAL) for name in _LISTS}
        own |= {name: FlagSpec(name, Nargs.ONE) for name in ("--model", "--config")}
        parser = ArgumentParser(vllm_catalog.SPECS | own, abbreviations=True)

        line = parser.read(words)
        if files := _remove(line, "--config"):
            given = {flag.name for flag in line.flags}
            saved = _read_config(Path(files[-1]), parser)
            line.flags[:0] = [flag for flag in saved if flag.name not in given]
        models = _remove(line, "--model")
        if not line.others:
            line.others = models[-1:] or _model_after_list(line)

        context.meta[VLLM_FLAGS] = [flag for flag in line.flags if flag.name not in own]
        return CommandLine([flag for flag in line.flags if flag.name in own], line.others)


def _remove(line: CommandLine, name: str) -> list[str]:
    values = [flag.values[0] for flag in line.flags if flag.name == name]
    line.flags = [flag for flag in line.flags if flag.name != name]
    return values


def _model_after_list(line: CommandLine) -> list[str]:
    """In `--served-model-name qwen MODEL`, the list has taken the model too."""
    return next(([flag.values.pop()] for flag in line.flags if len(flag.values) > 1), [])


def _read_config(path: Path, parser: ArgumentParser) -> list[Flag]:
    import yaml

    try:
        config = yaml.safe_load(read_text(path)) or {}
    except yaml.YAMLError as error:
        raise PlanError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(config, dict):
        raise PlanError(f"{path} must map the names of flags to their values")

    words = []
    for key, value in config.items():
        spec = parser.find(f"--{key}".partition(".")[0])
        if spec is None:
            raise PlanError(f"{path}: there is no flag --{key}")
        if spec.nargs is Nargs.NOTHING and value is not None:
            if not isinstance(value, bool):
                raise PlanError(f"{path}: {key} must be true or false")
            words.append(Flag(spec.name, on=value == spec.on).word)
        elif spec.nargs is Nargs.OPTIONAL and isinstance(value, bool):
            words.append(spec.name)
        elif value is not None:
            for item in value if isinstance(value, list) else [value]:
                text = json.dumps(item, default=str) if isinstance(item, dict | bool) else item
                words.append(f"--{key}={text}")
    return parser.read(words).flags
