"""`sluice eval`: perplexity on a text, and the distance from a reference model."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from tqdm import tqdm

from sluice.api import LLM
from sluice.cli.flags import ENGINE_FLAGS, FlagGroup, JsonFlag, ModelArgument
from sluice.cli.terminal import print_note, print_result, print_table
from sluice.errors import Error, RequestError
from sluice.files import read_text
from sluice.locate import locate_model, plan_model
from sluice.options import EngineOptions
from sluice.text.processor import TextProcessor
from sluice.units import format_bytes

if TYPE_CHECKING:
    from sluice.evaluation import Logits, Scores

DEFAULT_WINDOW = 512
_MAX_TOKEN_LENGTH = 64  # in characters, on average: how much of a long file is worth tokenizing

_REFERENCE_FLAGS = FlagGroup(
    "Reference (by default, as stored, with a lossless wire; other options are shared)",
    {
        "against_quantize": (str, "The reference's --quantize."),
        "against_dispatch_dtype": (str, "The reference's --dispatch-dtype."),
        "against_device": (str, "The reference's --device."),
    },
)


@ENGINE_FLAGS.passed_as("engine")
@_REFERENCE_FLAGS.passed_as("changes")
def evaluate(
    model: ModelArgument,
    *,
    text: Annotated[Path, typer.Option(help="UTF-8 text that is typical of your requests.")],
    against: Annotated[
        str | None, typer.Option(help="The reference, which may be MODEL itself.")
    ] = None,
    window: Annotated[
        int | None, typer.Option(min=2, help=f"Tokens of each piece. Default: {DEFAULT_WINDOW}.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=2, help="Use only so much of the text.")] = 8192,
    as_json: JsonFlag = False,
    changes: dict[str, Any],
    engine: EngineOptions,
) -> None:
    """Measure perplexity and, against a reference, KL divergence and top-1 agreement."""
    from sluice.evaluation import Scores, cut_windows

    sample = read_text(text)[: max_tokens * _MAX_TOKEN_LENGTH]
    runs = [(model, cast(EngineOptions, {"max_num_seqs": 1, **engine}))]
    if against is not None or changes:
        own = {name.removeprefix("against_"): value for name, value in changes.items()}
        options = {**runs[0][1], "quantize": None, "dispatch_dtype": None, **own}
        if against not in (None, model):
            options["revision"] = None  # it names a commit of MODEL's repository
        runs.append((against or model, cast(EngineOptions, options)))
    plans = [plan_model(name, options) for name, options in runs]
    context = min(plan["limits"]["max_model_len"] for plan in plans)
    if window is not None and window > context:
        raise RequestError(f"--window is {window}, but the context is {context} tokens")

    paths = [locate_model(name, options) for name, options in runs]
    start, tokens = _tokenize(sample, paths)
    windows = cut_windows(tokens[:max_tokens], start, window or min(DEFAULT_WINDOW, context))
    if not windows:
        raise RequestError(f"{text} holds too little text to predict a token")
    if len(tokens) > max_tokens:
        print_note(f"Using the first {max_tokens} tokens of {text}; --max-tokens takes more.")

    passes = [_logits(path, run[1], windows) for path, run in zip(paths, runs, strict=True)]
    scores = Scores()
    if len(passes) == 1:
        for tokens, logits in zip(windows, passes[0], strict=True):
            scores.add(tokens, logits)
    else:
        _compare(passes[0], passes[1], windows, scores)
    print_result(scores.summary(), _print_summary, as_json=as_json)


def _tokenize(text: str, paths: Sequence[Path]) -> tuple[list[int], list[int]]:
    """The token that begins every text, if the model has one, and this text's tokens."""
    tokenizer, *others = (TextProcessor(path).require_tokenizer() for path in paths)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    if any(other.encode(text, add_special_tokens=False) != tokens for other in others):
        raise RequestError("the two models tokenize the text differently, so cannot be compared")
    marked, plain = (tokenizer.encode("a", add_special_tokens=add)[:1] for add in (True, False))
    return marked if marked != plain else [], tokens


def _logits(path: Path, options: EngineOptions, windows: list[list[int]]) -> Iterator["Logits"]:
    with LLM(path, **options) as llm:
        for window in tqdm(windows, desc="Scoring", leave=False, disable=None):
            yield llm.logits(window)


def _compare(
    own: Iterator["Logits"],
    reference: Iterator["Logits"],
    windows: list[list[int]],
    scores: "Scores",
) -> None:
    """The reference's logits wait on disk, so that only one model is in memory at a time."""
    import numpy as np

    with tempfile.TemporaryFile() as spool:
        for index, logits in enumerate(reference):
            if index == 0:
                vocabulary = logits.shape[1]
                _check_disk(logits.itemsize * vocabulary * sum(map(len, windows)))
            spool.write(logits.data)
        spool.seek(0)
        for window, logits in zip(windows, own, strict=True):
            if logits.shape[1] != vocabulary:
                raise RequestError(
                    f"the model has {logits.shape[1]} logits and the reference {vocabulary}"
                )
            saved = np.frombuffer(spool.read(logits.nbytes), np.float32).reshape(logits.shape)
            scores.add(window, logits, saved)


def _check_disk(needed: int) -> None:
    folder = tempfile.gettempdir()
    if needed > (free := shutil.disk_usage(folder).free):
        raise Error(
            f"the reference's logits need {format_bytes(needed)} in {folder}, which has "
            f"{format_bytes(free)} free; lower --max-tokens, or set TMPDIR"
        )


def _print_summary(summary: dict[str, float]) -> None:
    rows = [("Predicted tokens", "{tokens}"), ("Perplexity", "{perplexity:.4f}")]
    if "mean_kl" in summary:
        rows += [
            ("Reference's perplexity", "{reference_perplexity:.4f}"),
            ("Ratio", "{perplexity_ratio:.4f} ± {perplexity_ratio_error:.4f}"),
            ("Mean KL divergence", "{mean_kl:.5f} ± {mean_kl_error:.5f}"),
            ("99th percentile", "{p99_kl:.5f}"),
            ("Top-1 agreement", "{top1_agreement:.2%}"),
        ]
    print_table((name, value.format(**summary)) for name, value in rows)
