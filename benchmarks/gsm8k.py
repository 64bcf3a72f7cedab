"""GSM8K accuracy through `sluice serve`, for each of several sets of engine options.

    python benchmarks/gsm8k.py MODEL test.jsonl train.jsonl --problems 200

Each line of the two files has a `question` and an `answer` that ends in `#### NUMBER`. The prompt
is a few solved problems and then the question, with no chat template, and decoding is greedy. With
`--log`, finished problems are kept in a file and not run again.
"""

import argparse
import http.client
import json
import math
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from serving import running_server

VARIANTS = [
    "--quantize none",
    "--quantize w8a8 --dispatch-dtype int8",
    "--quantize w8a8 --dispatch-dtype bf16",
    "--quantize w8a8 --dispatch-dtype fp8",
    "--quantize w8a8 --dispatch-dtype mxfp8",
    "--quantize w8a8 --dispatch-dtype mxfp4",
    "--quantize w4a8",
]
MOST_AT_ONCE = 200
NUMBER = r"-?\d[\d,]*(?:\.\d+)?"

Problem = dict[str, str]


def read_lines(path: Path) -> list[Problem]:
    lines = path.read_text(encoding="utf-8-sig").split("\n")
    return [json.loads(line) for line in lines if line.strip()]


def final_number(text: str) -> float | None:
    """The number after `####` or, failing that, the last one."""
    numbers = re.findall(rf"####\s*\$?({NUMBER})", text)[:1] or re.findall(NUMBER, text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def solved(shots: list[Problem]) -> str:
    """Without the data's calculator notes, which cost tokens and which no calculator serves."""
    return "".join(
        f"Question: {shot['question']}\nAnswer: {re.sub('<<.*?>>', '', shot['answer'])}\n\n"
        for shot in shots
    )


def complete(port: int, max_tokens: int, prompt: str) -> str:
    body = {"prompt": prompt, "temperature": 0, "max_tokens": max_tokens, "stop": "Question:"}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        response = connection.getresponse()
        reply = json.load(response)
    if response.status != 200:
        raise SystemExit(f"the server answered {response.status}: {reply}")
    return str(reply["choices"][0]["text"])


def answer_all(model: str, variant: str, prefix: str, prompts: list[str]) -> list[str]:
    limits = f"--max-num-seqs {MOST_AT_ONCE} --max-model-len 2048 --inter-token-latency-ms 0"
    with running_server([model, *shlex.split(f"{limits} {variant}")]) as (_, port):
        complete(port, 1, prefix)  # so that the others find it in the prefix cache
        with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
            return list(pool.map(partial(complete, port, 256), prompts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("test", type=Path)
    parser.add_argument("train", type=Path)
    parser.add_argument("--problems", type=int, default=200)
    parser.add_argument("--shots", type=int, default=4)
    parser.add_argument("--variant", action="append", help="engine options; the first is the base")
    parser.add_argument("--log", type=Path)
    arguments = parser.parse_args()

    problems = read_lines(arguments.test)[: arguments.problems]
    prefix = solved(read_lines(arguments.train)[: arguments.shots]) + "Question:"
    prompts = [f"{prefix} {problem['question']}\nAnswer:" for problem in problems]
    log = arguments.log
    entries = read_lines(log) if log and log.exists() else []

    print("| Options | Right | Accuracy | Gained | Lost | Same text |\n|---|---|---|---|---|---|")
    base: list[tuple[str, bool]] = []
    for variant in arguments.variant or VARIANTS:
        run = f"{arguments.model} {variant}"
        replies = {entry["prompt"]: entry["reply"] for entry in entries if entry["run"] == run}
        if missing := [prompt for prompt in prompts if prompt not in replies]:
            new = dict(
                zip(missing, answer_all(arguments.model, variant, prefix, missing), strict=True)
            )
            replies |= new
            if log:
                with log.open("a", encoding="utf-8") as file:
                    for prompt, reply in new.items():
                        print(json.dumps({"run": run, "prompt": prompt, "reply": reply}), file=file)

        results = [
            (replies[prompt], final_number(replies[prompt]) == final_number(problem["answer"]))
            for prompt, problem in zip(prompts, problems, strict=True)
        ]
        base = base or results
        pairs = list(zip(results, base, strict=True))
        right = sum(correct for _, correct in results)
        share = right / len(results)
        print(
            f"| `{variant}` | {right} of {len(results)}"
            f" | {share:.1%} ± {math.sqrt(share * (1 - share) / len(results)):.1%}"
            f" | {sum(own[1] > other[1] for own, other in pairs)}"
            f" | {sum(own[1] < other[1] for own, other in pairs)}"
            f" | {sum(own[0] == other[0] for own, other in pairs)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
