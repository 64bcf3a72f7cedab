"""How often a step finds an expert in memory, with a real model's routing.

python benchmarks/expert_hit_rate.py ibm-granite/granite-3.1-1b-a400m-instruct
"""

import argparse

from sluice import LLM, SamplingParams
from sluice.locate import plan_model

PROMPTS = [
    "Write a story about a lock keeper on the night of a flood.",
    "Write a Python class for a least-recently-used cache, with tests.",
    "Explain how a canal lock lifts a boat, and work out the water that one passage uses.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=100)
    args = parser.parse_args()
    modules = plan_model(args.model, {})["modules"]
    expert_bytes = sum(module["bytes"] for module in modules if module["role"] == "experts")

    print("| Experts of a layer in memory | Hit rate |\n|---|---|")
    for share in (0.25, 0.5, 0.75):
        with LLM(args.model, expert_memory=str(int(share * expert_bytes))) as llm:
            for prompt in PROMPTS:
                params = SamplingParams(temperature=0, max_tokens=args.tokens)
                llm.chat([{"role": "user", "content": prompt}], params)
            stats, cached = llm._engine.stats(), llm.plan["experts"]["cached_per_layer"]
        print(f"| {cached} | {1 - stats.expert_reads / stats.expert_uses:.0%} |")


if __name__ == "__main__":
    main()
