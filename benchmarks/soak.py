"""Soaks `sluice serve` with clients that chat, hang up and send nonsense.

It fails if a request is lost or answered wrongly, a page or slot leaks, or memory keeps growing.
Arguments after `--` go to `sluice serve`: a model, and a --cache-memory small enough to fill.
"""

import argparse
import http.client
import json
import mmap
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from serving import metrics, running_server

WORDS = ["the", "sluice", "gate", "lets", "water", "pass", "and", "holds", "back", "a", "flood"]
MOST_GROWTH = 0.02  # of memory, in the second half of the run
CHAT = "/v1/chat/completions"
NONSENSE = [
    b"{",
    b"[" * 5000,
    b'{"messages": 7}',
    b'{"messages": [{"role": "user", "content": "hi"}], "temperature": -1}',
    b'{"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "x"}]}]}',
    b'{"messages": [{"role": "user", "content": "hi"}], "logit_bias": {"99999999": 1}}',
]


class Client:
    """One user. `replies` is shared: what each repeatable request got the first time."""

    def __init__(self, port: int, seed: int, replies: dict[int, Any]) -> None:
        self._port = port
        self._random = random.Random(seed)
        self._replies = replies
        self._history: list[dict[str, str]] = []

    def run(self, until: float) -> Counter[str]:
        done: Counter[str] = Counter()
        actions = [self.chat, self.chat, self.repeat, self.ask_for_json, self.hang_up, self.garble]
        while time.monotonic() < until:
            action = self._random.choice(actions)
            action()
            done[action.__name__] += 1
        return done

    def chat(self) -> None:
        path = self._random.choice([CHAT, "/v1/messages"])
        last_event = "data: [DONE]" if path == CHAT else '"message_stop"'
        text = self._answer(path, self._next_turn() | {"stream": True})
        assert last_event in text[-60:], text[-300:]
        assert '"error"' not in text, text[-300:]
        self._history.append({"role": "assistant", "content": self._text(10)})

    def repeat(self) -> None:
        number = self._random.randrange(40)
        prompt = " ".join(random.Random(number % 8).choices(WORDS, k=20 + 3 * number))
        body = {"prompt": prompt, "seed": number, "max_tokens": 40, "logprobs": 1, "n": 2}
        choices = json.loads(self._answer("/v1/completions", body))["choices"]
        assert self._replies.setdefault(number, choices) == choices, f"request {number} changed"

    def ask_for_json(self) -> None:
        schema = {"name": "answer", "schema": {"enum": [[1, 2], "three"]}}
        body = {
            "messages": [{"role": "user", "content": self._text(10)}],
            "response_format": {"type": "json_schema", "json_schema": schema},
            "thinking_token_budget": 4,
        }
        [choice] = json.loads(self._answer(CHAT, body))["choices"]
        assert json.loads(choice["message"]["content"]) in ([1, 2], "three"), choice

    def hang_up(self) -> None:
        body = self._next_turn() | {"stream": self._random.random() < 0.5, "max_tokens": 500}
        with closing(self._send(CHAT, json.dumps(body).encode())) as connection:
            time.sleep(self._random.expovariate(2))
            connection.sock.shutdown(socket.SHUT_RDWR)
        self._history.pop()

    def garble(self) -> None:
        with closing(self._send(CHAT, self._random.choice(NONSENSE))) as connection:
            response = connection.getresponse()
            assert response.status == 400, (response.status, response.read())

    def _text(self, words: int) -> str:
        return " ".join(self._random.choices(WORDS, k=self._random.randint(1, words)))

    def _next_turn(self) -> dict[str, Any]:
        if len(self._history) > 8:
            self._history = []
        self._history.append({"role": "user", "content": self._text(25)})
        return {"messages": self._history, "max_tokens": self._random.randint(1, 60)}

    def _send(self, path: str, body: bytes) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=120)
        connection.request("POST", path, body, {"content-type": "application/json"})
        return connection

    def _answer(self, path: str, body: dict[str, Any]) -> str:
        with closing(self._send(path, json.dumps(body).encode())) as connection:
            response = connection.getresponse()
            text = response.read().decode()
            assert response.status == 200, (response.status, text)
            return text


def resident_mib(server: subprocess.Popen[bytes]) -> float:
    """Of the server and its workers."""
    tasks = Path(f"/proc/{server.pid}/task").glob("*/children")
    processes = [str(server.pid), *(pid for task in tasks for pid in task.read_text().split())]
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in processes)
    return pages * mmap.PAGESIZE / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("serve", nargs="+")
    arguments = parser.parse_args()

    with running_server(arguments.serve) as (server, port):
        until, replies = time.monotonic() + arguments.seconds, dict[int, Any]()
        with ThreadPoolExecutor(arguments.clients) as pool:
            clients = [Client(port, seed, replies) for seed in range(arguments.clients)]
            runs = [pool.submit(client.run, until) for client in clients]
            memory = []
            for _ in range(10):
                time.sleep(arguments.seconds / 10)
                memory.append(resident_mib(server))
            done = sum((run.result() for run in runs), Counter[str]())
        time.sleep(2)  # for the last hang-ups to be noticed
        final = metrics(port)

    print("requests:", dict(done))
    print("MiB after each tenth of the run:", *(f"{mib:.0f}" for mib in memory))
    for name in ("prompt_tokens", "cached_tokens", "generated_tokens", "preemptions"):
        print(f"{name}: {final[f'{name}_total']:.0f}")
    held = ("sequences_running", "sequences_waiting", "kv_pages_used", "state_slots_used")
    problems = [f"{name} is {final[name]:.0f} at the end" for name in held if final[name]]
    if final["requests_total"] != done.total():
        problems.append(f"{done.total()} requests were sent, and {final['requests_total']} ended")
    if memory[-1] > memory[4] * (1 + MOST_GROWTH):
        problems.append("memory kept growing")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
