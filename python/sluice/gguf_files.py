"""Chooses among the GGUF files of a folder or a repository, by their names."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from sluice import _core
from sluice.errors import CheckpointError
from sluice.units import format_bytes

_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q(\d)_\w+|B?F16|F32|(?:MX|NV)FP4\w*)(?![a-z0-9])", re.IGNORECASE
)
# Vision towers, importance matrices, MTP heads on their own, and the twins that macOS leaves.
_NOT_A_MODEL = re.compile(r"mmproj|^imatrix|[-_.]imatrix\.gguf$|^mtp-|^\.", re.IGNORECASE)
# About how much memory a file takes over its size, by the bits in its name. Types with fewer than
# four are widened.
_GROWTH = {"1": 2.7, "2": 1.9, "3": 1.4}
_USUAL_GROWTH = 1.03
_SMALLEST_CACHES = 1 << 30


def choose_gguf(source: str, sizes: Mapping[str, int], choice: str | None) -> list[str]:
    """The parts of the one model that `choice` means: a quantisation, or a file's name."""
    models: dict[str, list[str]] = {}
    for name in sorted(filter(_is_model, sizes)):
        models.setdefault(_ENDING.sub("", name), []).append(name)
    if not models:
        raise CheckpointError(f"{source} has no GGUF model")
    chosen = list(models) if choice is None else _matching(list(models), _ENDING.sub("", choice))
    if len(chosen) == 1:
        return models[chosen[0]]

    problem = f"has several GGUF models{f' that match {choice}' if choice else ''}"
    lines = [f"{source} {problem if chosen else f'has no {choice}'}. Choose one of these:"]
    totals = {model: sum(map(sizes.__getitem__, models[model])) for model in chosen or models}
    labels = {model: _shortest_choice(list(models), model) for model in totals}
    width = max(map(len, labels.values()))
    for model in sorted(totals, key=totals.__getitem__):
        verdict = "fits" if _fits(model, totals[model]) else "needs more memory than is free"
        lines.append(
            f"  {source}:{labels[model]:{width}}  {format_bytes(totals[model]):>10}  {verdict}"
        )
    raise CheckpointError("\n".join(lines))


def _is_model(name: str) -> bool:
    file = PurePosixPath(name).name
    is_aside = _NOT_A_MODEL.search(file) and not ("imatrix" in file and _quantization(file))
    return name.endswith(".gguf") and not is_aside


def _quantization(model: str) -> re.Match[str] | None:
    return next(reversed(list(_QUANTIZATION.finditer(model))), None)


def _label(model: str) -> str:
    return match[0] if (match := _quantization(model)) else PurePosixPath(model).name


def _matching(models: list[str], choice: str) -> list[str]:
    """By the first way of naming a model that finds any."""
    names = {
        model: (model, PurePosixPath(model).name, _label(model), _label(model).removeprefix("UD-"))
        for model in models
    }
    ways = ([m for m in models if names[m][way].lower() == choice.lower()] for way in range(4))
    return next(filter(None, ways), [])


def _shortest_choice(models: list[str], model: str) -> str:
    return _label(model) if _matching(models, _label(model)) == [model] else f"{model}.gguf"


def _fits(model: str, size: int) -> bool:
    match = _quantization(model)
    growth = _GROWTH.get(match[1] if match else "", _USUAL_GROWTH)
    return size * growth + _SMALLEST_CACHES <= _core.available_memory()
