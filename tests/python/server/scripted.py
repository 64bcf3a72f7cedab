"""The real server in a thread, over an engine that says what a test tells it to."""

import asyncio
import json
import os
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

from server.harness import MODEL, PATIENCE_S, Server, eventually
from sluice import _core
from sluice.server.listener import Listener, reserve_port
from sluice.server.settings import Settings
from sluice.server.state import ServerState
from sluice.text.processor import TextProcessor
from synthetic.configs import VOCAB_SIZE
from synthetic.text import END_OF_TURN

Finish = _core.FinishReason
CONTEXT = 4000


@dataclass
class Output:
    tokens: list
    finish_reason: Finish = Finish.NONE
    error: str = ""
    index: int = 0
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    cached_tokens: int = 0
    matched_tokens: int = 0
    queue_seconds: float = 0
    wants_mask: bool = False


class OutputNotifier:
    def __init__(self):
        self._descriptor = os.eventfd(0)
        self._keys = deque()

    def fileno(self):
        return self._descriptor

    def notify(self, key):
        self._keys.append(key)
        os.eventfd_write(self._descriptor, 1)

    def take(self):
        return [self._keys.popleft() for _ in range(os.eventfd_read(self._descriptor))]


class Stream:
    def __init__(self, notify):
        self._notify = notify
        self._outputs = deque()
        self.cancelled = False

    def feed(self, outputs):
        for output in outputs:
            self._outputs.append(output)
            self._notify()

    def next(self, _timeout):
        return [self._outputs.popleft()]

    def allow(self, _index, _mask):
        pass

    def allow_any(self, _index):
        pass

    def cancel(self, _index):
        self.cancelled = True


class Engine:
    def __init__(self):
        self.script = []
        self.requests = []
        self.streams = []
        self.step_seconds = 0
        self.failure = ""

    def submit(self, requests, notifier, key):
        self.requests += requests
        stream = Stream(lambda: notifier.notify(key))
        stream.feed(self.script)
        self.streams.append(stream)
        return stream

    def stats(self):
        return SimpleNamespace(step_seconds=self.step_seconds, failure=self.failure, recovering="")

    def expert_load(self):
        return []

    def plan_json(self):
        return json.dumps({"vision": {"enabled": False}, "reasons": {"vision.enabled": "no tower"}})

    def vocab_size(self):
        return VOCAB_SIZE

    def max_model_len(self):
        return CONTEXT


class RecordingText(TextProcessor):
    def chat_prompt(self, *arguments, **options):
        self.latest = super().chat_prompt(*arguments, **options)
        # The engine's Thinking cannot be read back, so note what it is made from.
        object.__setattr__(self.latest, "thinking", mock.Mock(wraps=self.latest.thinking))
        return self.latest


class ScriptedServer(Server):
    def __init__(self, port, engine, text, state):
        super().__init__(port)
        self.engine, self.text, self.state = engine, text, state

    def reset(self):
        self.engine.__init__()

    def outputs(self, text, finish=Finish.STOP, *, chunk=1, **fields):
        tokens = self.text.tokenizer.encode(text, add_special_tokens=False)
        tokens += [END_OF_TURN] if finish == Finish.STOP else []
        outputs = [Output(tokens[i : i + chunk], **fields) for i in range(0, len(tokens), chunk)]
        if finish == Finish.ERROR:
            return [*outputs, Output([], finish, "the logits are not finite")]
        outputs[-1].finish_reason = finish
        return outputs

    def say(self, *arguments, **options):
        """Every request from now on gets this reply."""
        self.engine.script = self.outputs(*arguments, **options)

    @property
    def prompt(self):
        """The text of the latest chat."""
        return self.text.latest.text

    @property
    def thinking(self):
        """What the engine was told of the latest chat's thinking."""
        assert self.engine.requests[-1].thinking is not None
        prompt = self.text.latest
        [budget] = prompt.thinking.call_args.args
        return SimpleNamespace(open=prompt.thinking_open, budget=budget)

    def stream(self, index=0):
        """Of a request that has been sent, once it reaches the engine."""
        return eventually(lambda: self.engine.streams[index:])[0]


@contextmanager
def serve_scripted(folder, **settings):
    usual = {"model_names": [MODEL], "stall_seconds": 100, "shutdown_seconds": 0}
    engine, text, started = Engine(), RecordingText(folder), Future()

    async def run(port):
        with mock.patch.object(_core, "OutputNotifier", OutputNotifier):
            state = ServerState(engine, text, Settings(**usual | settings))
        listener, loop = Listener(state, port), asyncio.get_running_loop()
        # This runs once `serve` has opened the port.
        loop.call_soon(
            started.set_result, (state, lambda: loop.call_soon_threadsafe(listener.stop))
        )
        await listener.serve()

    with reserve_port("127.0.0.1", 0) as port:
        thread = threading.Thread(target=lambda: asyncio.run(run(port)), daemon=True)
        thread.start()
        state, stop = started.result(PATIENCE_S)
        try:
            yield ScriptedServer(port.getsockname()[1], engine, text, state)
        finally:
            stop()
            thread.join(PATIENCE_S)
