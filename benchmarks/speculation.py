"""One stream's speed with and without speculation, in turn, and how many drafts are right.

python benchmarks/speculation.py ibm-granite/granite-3.1-1b-a400m-instruct --quantize w8a8
"""

import argparse
import time
from pathlib import Path
from statistics import median

from sluice import LLM, SamplingParams

SOURCE = (Path(__file__).parent / "serving.py").read_text()
PROMPTS = {
    "Editing code": f"```python\n{SOURCE}```\n\nRewrite this file with `port` renamed to"
    " `tcp_port`. Change nothing else.",
    "Writing prose": "Write a story about a lock keeper on the night of a flood.",
}


def reply(llm: LLM, prompt: str, tokens: int) -> tuple[list[int], float]:
    """The tokens, and the speed of those after the first."""
    params = SamplingParams(temperature=0, max_tokens=tokens)
    pieces = llm.stream_chat([{"role": "user", "content": prompt}], params)
    first = next(pieces).token_ids
    start = time.perf_counter()
    rest = [token for piece in pieces for token in piece.token_ids]
    return first + rest, len(rest) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--drafts", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--repeat", type=int, default=5)
    args = parser.parse_args()

    print("| Task | Plain, tokens/s | Speed with drafts | Drafts kept |\n|---|---|---|---|")
    with (
        LLM(args.model, quantize=args.quantize, num_speculative_tokens=0) as plain,
        LLM(args.model, quantize=args.quantize, num_speculative_tokens=args.drafts) as drafting,
    ):
        for task, prompt in PROMPTS.items():
            before = drafting._engine.stats()
            speeds, ratios = [], []
            for _ in range(args.repeat):
                expected, speed = reply(plain, prompt, args.tokens)
                tokens, drafting_speed = reply(drafting, prompt, args.tokens)
                if tokens != expected:
                    raise SystemExit("speculation changed the reply")
                speeds.append(speed)
                ratios.append(drafting_speed / speed)
            after = drafting._engine.stats()
            kept = after.accepted_tokens - before.accepted_tokens
            made = after.drafted_tokens - before.drafted_tokens
            print(f"| {task} | {median(speeds):.1f} | {median(ratios):.2f}x | {kept} of {made} |")


if __name__ == "__main__":
    main()
