"""`sluice balance`: a placement file, from the experts that a sample of text uses."""

import os
from pathlib import Path
from typing import Annotated

import typer

from sluice.api import LLM
from sluice.cli.flags import ENGINE_FLAGS, FlagGroup, ModelArgument
from sluice.cli.terminal import printable
from sluice.errors import Error, PlanError, RequestError
from sluice.files import read_text, refuse_to_overwrite
from sluice.locate import locate_model, plan_model
from sluice.options import EngineOptions, SamplingParams
from sluice.placement import is_placement_file, write_placement
from sluice.text.processor import TextProcessor

PROMPT_TOKENS = 1024

# Routing is the same on any number of ranks, so counting needs no more of them.
_FLAGS = FlagGroup(
    ENGINE_FLAGS.title,
    {
        name: flag
        for name, flag in ENGINE_FLAGS.flags.items()
        if name not in ("ep_size", "tp_size", "expert_placement")
    },
)


@_FLAGS.passed_as("engine")
def balance(
    model: ModelArgument,
    *,
    text: Annotated[Path, typer.Option(help="UTF-8 text that is typical of your requests.")],
    ep_size: Annotated[int, typer.Option(min=1, max=1024, help="The ranks to place experts on.")],
    out: Annotated[Path, typer.Option(dir_okay=False, help="The placement file to write.")],
    redundant: Annotated[
        int, typer.Option(min=0, help="The most extra copies of hot experts in each layer.")
    ] = 0,
    engine: EngineOptions,
) -> None:
    """Count the experts that a text uses, and write a file for --expert-placement."""
    sample = read_text(text)
    if not sample.strip():
        raise RequestError(f"{text} holds no text")
    out = out.expanduser()
    refuse_to_overwrite(out, [text])
    if not os.access(out.resolve().parent, os.W_OK):
        raise Error(f"cannot write {out}: its folder is missing or read-only")
    if plan_model(model, engine)["moe"]["path"] is None:
        raise PlanError("the model has no routed experts to place")

    path = locate_model(model, engine)
    # An earlier placement may be kept with the model, and is there to be replaced.
    if not is_placement_file(out):
        refuse_to_overwrite(
            out, path.rglob("*") if path.is_dir() else [path, *path.parent.glob("*.gguf")]
        )
    tokens = TextProcessor(path).require_tokenizer().encode(sample, add_special_tokens=False)
    with LLM(path, **engine) as llm:
        length = max(1, min(PROMPT_TOKENS, llm.plan["limits"]["max_model_len"] - 1))
        prompts = [tokens[start : start + length] for start in range(0, len(tokens), length)]
        # Asking for their scores takes the tokens through the last layer too.
        llm.generate(prompts, SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0))
        load = llm.expert_load()

    before, after = write_placement(out, load, ep_size=ep_size, redundant=redundant)
    print(f"Wrote {printable(str(out))} for {ep_size} ranks, from {len(tokens)} tokens.")
    print(f"The busiest rank does {after:.2f} times the mean work; without it, {before:.2f}.")
