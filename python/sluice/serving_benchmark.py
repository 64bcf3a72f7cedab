"""Puts load on an OpenAI-compatible server, and times its replies."""

import itertools
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from sluice.client import Client, Json
from sluice.errors import Error

_MAX_CLIENTS = 1024
_SYLLABLES = [consonant + vowel for consonant in "bdfghklmnprstvw" for vowel in "aeiou"]
_TRIAL_WORDS = 32


@dataclass(frozen=True)
class Load:
    dataset_name: Literal["random", "agent"]
    num_prompts: int  # with `agent`, conversations
    input_len: int  # tokens that are new in each request
    output_len: int
    prefix_len: int  # tokens with which all prompts begin
    turns: int
    request_rate: float | None
    max_concurrency: int | None
    seed: int


@dataclass
class Reply:
    start: float = field(default_factory=time.perf_counter)
    token_times: list[float] = field(default_factory=list)
    text: str = ""
    usage: Json = field(default_factory=dict)
    error: str = ""

    def add(self, chunk: Json) -> None:
        """Tokens that come together share the wait for them, as in a server's own metrics."""
        now, self.usage = time.perf_counter(), chunk.get("usage") or self.usage
        [choice] = chunk.get("choices") or [{}]
        delta = choice.get("delta") or {}
        text = choice.get("text") or delta.get("content") or delta.get("reasoning_content") or ""
        self.text += text
        new = (
            self.usage["completion_tokens"] - len(self.token_times)
            if chunk.get("usage")
            else bool(text)
        )
        last = self.token_times[-1] if self.token_times else now
        self.token_times += [last + (now - last) * (i + 1) / new for i in range(new)]


class ServingBenchmark:
    def __init__(self, client: Client, model: str, load: Load) -> None:
        self._client = client
        self._load = load
        self._body = {
            "model": model,
            "max_tokens": load.output_len,
            "ignore_eos": True,
            "temperature": 1,
        }
        # One request warms the server up, and shows how its tokenizer takes these words.
        self._tokens_per_word = 1.0
        trial = self._send(
            "/v1/completions", {"prompt": self._words(_TRIAL_WORDS, "trial"), "max_tokens": 1}
        )
        if trial.error or not trial.usage:
            raise Error(f"a trial request failed: {trial.error or 'the server reports no usage'}")
        self._tokens_per_word = trial.usage["prompt_tokens"] / _TRIAL_WORDS

    def run(self) -> Json:
        load, gaps = self._load, random.Random(self._load.seed)
        clients = min(load.max_concurrency or _MAX_CLIENTS, load.num_prompts)
        job = self._converse if load.dataset_name == "agent" else self._complete
        start = due = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            futures = []
            for index in range(load.num_prompts):
                time.sleep(max(0, due - time.perf_counter()))
                futures.append(pool.submit(job, index))
                if load.request_rate:
                    due += gaps.expovariate(load.request_rate)
        replies = [reply for future in futures for reply in future.result()]
        return _summary(replies, time.perf_counter() - start)

    def _words(self, tokens: int, name: object) -> str:
        draw = random.Random(f"{self._load.seed} {name}")
        count = math.ceil(tokens / self._tokens_per_word)
        return "".join(" " + "".join(draw.choices(_SYLLABLES, k=2)) for _ in range(count))

    def _complete(self, index: int) -> list[Reply]:
        prompt = self._words(self._load.prefix_len, "prefix") + self._words(
            self._load.input_len, index
        )
        return [self._send("/v1/completions", {"prompt": prompt})]

    def _converse(self, index: int) -> list[Reply]:
        """As an agent does, it sends the whole conversation again with each new result."""
        load, replies = self._load, []
        messages = [
            {"role": "system", "content": "Go on." + self._words(load.prefix_len, "prefix")}
        ]
        for turn in range(load.turns):
            messages.append({"role": "user", "content": self._words(load.input_len, (index, turn))})
            replies.append(self._send("/v1/chat/completions", {"messages": messages}))
            if replies[-1].error:
                break
            messages.append({"role": "assistant", "content": replies[-1].text})
        return replies

    def _send(self, path: str, fields: Json) -> Reply:
        reply = Reply()
        try:
            for chunk in self._client.stream(path, self._body | fields):
                reply.add(chunk)
        except Error as error:
            reply.error = str(error)
        return reply


def _summary(replies: list[Reply], seconds: float) -> Json:
    """Under the names of `vllm bench serve`."""
    done = [reply for reply in replies if not reply.error and reply.token_times]
    errors = [reply.error for reply in replies if reply.error]
    if not done:
        raise Error(f"every request failed: {errors[0] if errors else 'no tokens came'}")
    inputs = sum(reply.usage.get("prompt_tokens", 0) for reply in done)
    outputs = sum(len(reply.token_times) for reply in done)
    details = [reply.usage.get("prompt_tokens_details") or {} for reply in done]
    result: Json = {
        "duration": seconds,
        "completed": len(done),
        "failed": len(replies) - len(done),
        "first_error": errors[0] if errors else None,
        "total_input_tokens": inputs,
        "total_cached_tokens": sum(detail.get("cached_tokens") or 0 for detail in details),
        "total_output_tokens": outputs,
        "request_throughput": len(done) / seconds,
        "output_throughput": outputs / seconds,
        "total_token_throughput": (inputs + outputs) / seconds,
    }
    latencies = {
        "ttft": [reply.token_times[0] - reply.start for reply in done],
        "itl": [b - a for reply in done for a, b in itertools.pairwise(reply.token_times)],
        "e2el": [reply.token_times[-1] - reply.start for reply in done],
    }
    for name, values in latencies.items():
        result[f"mean_{name}_ms"] = 1000 * float(np.mean(values)) if values else None
        for label, percent in (("median", 50), ("p90", 90), ("p99", 99)):
            result[f"{label}_{name}_ms"] = (
                1000 * float(np.percentile(values, percent)) if values else None
            )
    return result
