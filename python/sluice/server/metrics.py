"""What /metrics shows."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sluice import _core
from sluice.outputs import FinishReason
from sluice.server.health import HealthMonitor
from sluice.server.vllm_metrics import VllmMetrics

_SECONDS = [float(f"{digit}e{power}") for power in range(-3, 3) for digit in (1, 2.5, 5)]

# The name and the help of each, by its field in the engine's Stats.
_GAUGES = {
    "running": ("sequences_running", "Sequences that are being computed."),
    "waiting": ("sequences_waiting", "Sequences in the queue."),
    "step_seconds": ("step_seconds", "How long the present step has run."),
    "pages": ("kv_pages", "KV pages in all."),
    "used_pages": ("kv_pages_used", "KV pages that sequences hold."),
    "cached_pages": ("kv_pages_cached", "KV pages that only the prefix cache holds."),
    "slots": ("state_slots", "State slots in all."),
    "used_slots": ("state_slots_used", "State slots that sequences hold."),
    "cached_slots": ("state_slots_cached", "State slots that only the prefix cache holds."),
}
_COUNTERS = {
    "steps": "Steps of the engine.",
    "prompt_tokens": "Tokens in prompts.",
    "cached_tokens": "Tokens of prompts that came from the prefix cache.",
    "restored_tokens": "Tokens in prefixes that were read from --cache-dir.",
    "expert_uses": "Times that a step needed an expert, with experts on disk.",
    "expert_reads": "Times that such an expert had to be read.",
    "computed_tokens": "Tokens that went through the model.",
    "generated_tokens": "Tokens sampled.",
    "encoded_images": "Images that went through the vision tower.",
    "drafted_tokens": "Tokens that speculation guessed.",
    "accepted_tokens": "Guesses that were right.",
    "preemptions": "Times that a sequence gave up its memory to wait.",
    "rank_restarts": "Times that a worker was started in a lost one's place.",
}


@dataclass(slots=True)
class SequenceStats:
    """Of one sequence. Times are those of `time.monotonic`."""

    arrival: float
    submission: float
    prompt_tokens: int
    queue_seconds: float = 0
    tokens: int = 0
    first_token: float | None = None
    last_token: float = 0


class Metrics:
    def __init__(self, engine: _core.Engine, monitor: HealthMonitor, model_name: str) -> None:
        self.registry = CollectorRegistry()
        self._vllm = VllmMetrics(engine, model_name, self.registry)
        self.registry.register(_EngineCollector(engine, monitor, self._vllm))
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "sluice_requests",
            "Requests by how they ended. The status 499 means that the client left.",
            ["route", "status"],
            registry=self.registry,
        )
        self.first_token = self._seconds("time_to_first_token", "From arrival to the first token.")
        self._queue = self._seconds("queue", "From submission to a sequence's first step.")
        self._inter_token = self._seconds("inter_token", "Between the tokens of a sequence.")
        self.duration = self._seconds("request", "From arrival to the end of a generated reply.")

    def advance(self, sequence: SequenceStats, tokens: int) -> None:
        now, gaps = time.monotonic(), tokens
        if sequence.first_token is None:
            sequence.first_token = sequence.last_token = now
            self._vllm.observe("time_to_first_token_seconds", now - sequence.arrival)
            self._queue.observe(sequence.queue_seconds)
            gaps -= 1
        for _ in range(gaps):
            seconds = (now - sequence.last_token) / gaps
            self._inter_token.observe(seconds)
            self._vllm.observe("inter_token_latency_seconds", seconds)
        sequence.tokens += tokens
        sequence.last_token = now

    def finish(self, sequence: SequenceStats, reason: FinishReason) -> None:
        self._vllm.finished[reason].inc()
        if sequence.first_token is None or reason not in ("stop", "length"):
            return
        decoding = sequence.last_token - sequence.first_token
        self._vllm.observe("e2e_request_latency_seconds", sequence.last_token - sequence.arrival)
        prefill = sequence.first_token - sequence.submission - sequence.queue_seconds
        self._vllm.observe("request_queue_time_seconds", sequence.queue_seconds)
        self._vllm.observe("request_prefill_time_seconds", prefill)
        self._vllm.observe("request_inference_time_seconds", prefill + decoding)
        self._vllm.observe("request_decode_time_seconds", decoding)
        if (gaps := sequence.tokens - 1) > 0:
            self._vllm.observe("request_time_per_output_token_seconds", decoding / gaps)
        self._vllm.observe("request_prompt_tokens", sequence.prompt_tokens)
        self._vllm.observe("request_generation_tokens", sequence.tokens)

    def complete(self, sequences: list[SequenceStats], n: int) -> None:
        """All of a request's sequences have finished: `n` for each prompt in turn."""
        for start in range(0, len(sequences), n):
            self._vllm.observe("request_params_n", n)
            longest = max(sequence.tokens for sequence in sequences[start : start + n])
            self._vllm.observe("request_max_num_generation_tokens", longest)

    def _seconds(self, name: str, description: str) -> Histogram:
        name = f"sluice_{name}_seconds"
        return Histogram(name, description, buckets=_SECONDS, registry=self.registry)


class _EngineCollector(Collector):
    def __init__(self, engine: _core.Engine, monitor: HealthMonitor, vllm: VllmMetrics) -> None:
        self._engine = engine
        self._monitor = monitor
        self._vllm = vllm

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()  # once, so that both sets of names agree
        yield from self._vllm.collect(stats)
        for field, (name, description) in _GAUGES.items():
            yield GaugeMetricFamily(f"sluice_{name}", description, getattr(stats, field))
        for field, description in _COUNTERS.items():
            yield CounterMetricFamily(f"sluice_{field}", description, getattr(stats, field))
        yield GaugeMetricFamily(
            "sluice_recovering", "1 while a lost rank is replaced.", int(bool(stats.recovering))
        )
        load = CounterMetricFamily(
            "sluice_expert_tokens", "Tokens routed to each expert.", labels=["layer", "expert"]
        )
        for layer, counts in enumerate(self._monitor.expert_load):
            for expert, tokens in enumerate(counts):
                load.add_metric([str(layer), str(expert)], tokens)
        yield load
