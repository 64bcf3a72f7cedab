"""Times the same requests through `sluice serve`, streamed, and as one batch of `LLM.generate`.

The two run by turns, each with its own copy of the model, and every turn has new prompts.
"""

import argparse
import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from statistics import median

from serving import running_server

from sluice import LLM, SamplingParams


def stream(port: int, tokens: int, prompt: list[int]) -> str:
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    body |= {"temperature": 1, "seed": prompt[0]}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        headers = {"content-type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        return "".join(
            json.loads(line[6:])["choices"][0]["text"]
            for line in connection.getresponse()
            if line.startswith(b"data: {")
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--prompt", type=int, default=128, help="tokens in each prompt")
    parser.add_argument("--tokens", type=int, default=128, help="tokens in each reply")
    parser.add_argument("--repeat", type=int, default=5)
    arguments = parser.parse_args()

    flags = ["--quantize", arguments.quantize, "--max-num-seqs", str(arguments.streams)]
    total = arguments.streams * arguments.tokens
    shares = []
    with (
        running_server([arguments.model, *flags]) as (_, port),
        LLM(arguments.model, quantize=arguments.quantize, max_num_seqs=arguments.streams) as llm,
        ThreadPoolExecutor(arguments.streams) as clients,
    ):
        llm.generate([0], SamplingParams(max_tokens=2))
        print(f"{'engine tok/s':>14}{'served tok/s':>14}{'share':>8}")
        for turn in range(arguments.repeat):
            draw = random.Random(turn)
            prompts = [
                draw.choices(range(500), k=arguments.prompt) for _ in range(arguments.streams)
            ]
            params = [
                SamplingParams(
                    max_tokens=arguments.tokens, ignore_eos=True, temperature=1, seed=p[0]
                )
                for p in prompts
            ]
            start = time.perf_counter()
            own = [result.outputs[0].text for result in llm.generate(prompts, params)]
            middle = time.perf_counter()
            served = list(clients.map(partial(stream, port, arguments.tokens), prompts))
            own_speed, speed = total / (middle - start), total / (time.perf_counter() - middle)
            if llm.plan["device"]["name"] == "cpu" and own != served:
                raise SystemExit("the server's replies differ from the engine's")
            shares.append(speed / own_speed)
            print(f"{own_speed:14.1f}{speed:14.1f}{shares[-1]:8.0%}", flush=True)
    print(f"median share: {median(shares):.0%}")


if __name__ == "__main__":
    main()
