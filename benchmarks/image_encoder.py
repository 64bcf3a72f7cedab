"""Times the vision tower of Qwen3.5-35B-A3B, with random weights, in sluice and in transformers.

    python benchmarks/image_encoder.py /tmp/tower --pairs 3

The folder gets a checkpoint whose text model is one narrow layer, so sluice's time is all but
the tower's. Run it with --no-peer to see sluice's memory alone. It needs `make setup-reference`.
"""

import argparse
import os
import resource
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from sluice import _core
from sluice.options import core_options

TOKEN_PIXELS, PATCH_SIDE, PATCH_VALUES = 1024, 16, 1536
TOWER = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "out_hidden_size": 2048,
    "patch_size": PATCH_SIDE,
}
TEXT = {
    "hidden_size": 2048,
    "intermediate_size": 32,
    "vocab_size": 64,
    "num_hidden_layers": 1,
    "layer_types": ["full_attention"],
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}


def write_checkpoint(folder: Path, depth: int) -> None:
    import torch
    import transformers

    config = transformers.Qwen3_5Config(text_config=TEXT, vision_config=TOWER | {"depth": depth})
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    for parameter in model.parameters():
        parameter.data = parameter.data.normal_(0, 0.02).to(torch.bfloat16)
    model.save_pretrained(folder)


def sluice_encoder(folder: Path, side: int, threads: int, quantize: str) -> Callable[[], object]:
    options = core_options(
        {"threads": threads, "quantize": quantize, "max_model_len": side * side // TOKEN_PIXELS}
    )
    engine = _core.Engine(folder, options, lambda _done, _total: None)

    def encode() -> object:
        image = _core.Image(side, side, os.urandom(3 * side * side))
        return engine.logits([0] * engine.max_model_len(), [_core.PromptImage(0, image)])

    return encode


def transformers_encoder(folder: Path, side: int, threads: int, dtype: str) -> Callable[[], object]:
    import torch
    import transformers

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    grid = side // PATCH_SIDE
    pixels = torch.randn(grid * grid, PATCH_VALUES, dtype=model.dtype)
    return partial(model.model.visual, pixels, torch.tensor([[1, grid, grid]]))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--depth", type=int, default=27, help="of a folder that is to be written")
    parser.add_argument("--side", type=int, default=1024, help="in pixels, a multiple of 32")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--quantize", nargs="+", default=["none", "w8a8"])
    parser.add_argument("--dtype", default="float32", help="transformers'; take its fastest")
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    if not args.folder.exists():
        write_checkpoint(args.folder, args.depth)

    shared = args.folder, args.side, args.threads
    encoders = {f"sluice, {form}": sluice_encoder(*shared, form) for form in args.quantize}
    if args.peer:
        encoders["transformers"] = transformers_encoder(*shared, args.dtype)
    runs = [list(map(seconds, encoders.values())) for _ in range(args.pairs)]
    for index, name in enumerate(encoders):
        ratio = median(run[-1] / run[index] for run in runs)
        print(f"{name}: {median(run[index] for run in runs):.2f} s, {ratio:.2f} times the last")
    if not args.peer:
        print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")


if __name__ == "__main__":
    main()
