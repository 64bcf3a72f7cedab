"""What --cache-dir gains after a restart, and what it costs while it writes.

python benchmarks/disk_cache.py MODEL /path/on/the/disk/to/measure
"""

import argparse
import os
import random
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from sluice import LLM, SamplingParams


def seconds_for(llm: LLM, prompts: list[list[int]], tokens: int) -> tuple[float, object]:
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, seed=0, logprobs=1)
    start = time.perf_counter()
    results = llm.generate(prompts, params)
    return time.perf_counter() - start, [result.outputs for result in results]


def random_prompts(count: int, length: int) -> list[list[int]]:
    return [random.choices(range(30000), k=length) for _ in range(count)]


def drop_from_page_cache(folder: str) -> None:
    for path in Path(folder).glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_restart(model: str, folder: str, length: int) -> None:
    prompts, runs = random_prompts(1, length), []
    for _ in range(2):
        drop_from_page_cache(folder)
        with LLM(model, cache_dir=folder) as llm:
            runs.append(seconds_for(llm, prompts, 1))
    (cold, expected), (resumed, reply) = runs
    if reply != expected:
        raise SystemExit("the cache changed the reply")
    print(f"First token: {cold:.2f} s cold, {resumed:.2f} s after a restart, {cold / resumed:.0f}x")


def time_writing(model: str, folder: str, pairs: int) -> None:
    """No prompt repeats, so the cache only costs."""
    ratios = []
    with LLM(model) as plain, LLM(model, cache_dir=folder) as caching:
        for _ in range(pairs + 1):
            prompts = random_prompts(4, 400)
            ratios.append(seconds_for(plain, prompts, 32)[0] / seconds_for(caching, prompts, 32)[0])
    ratios = sorted(ratios[1:])
    print(f"Throughput over none: {median(ratios):.3f}, from {ratios[0]:.3f} to {ratios[-1]:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("parent", help="where to make a temporary cache folder")
    parser.add_argument("--prompt", type=int, default=16384)
    parser.add_argument("--pairs", type=int, default=7)
    args = parser.parse_args()
    random.seed(0)
    with TemporaryDirectory(dir=args.parent) as folder:
        time_restart(args.model, folder, args.prompt)
        time_writing(args.model, folder, args.pairs)


if __name__ == "__main__":
    main()
