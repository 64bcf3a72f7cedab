"""What /metrics shows."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sluice import _core
from sluice.server.health import Monitor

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
    "computed_tokens": "Tokens that went through the model.",
    "generated_tokens": "Tokens sampled.",
    "drafted_tokens": "Tokens that speculation guessed.",
    "accepted_tokens": "Guesses that were right.",
    "preemptions": "Times that a sequence gave up its memory to wait.",
}


class Metrics:
    def __init__(self, engine: _core.Engine, monitor: Monitor) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_EngineCollector(engine, monitor))
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "sluice_requests",
            "Requests by how they ended. The status 499 means that the client left.",
            ["route", "status"],
            registry=self.registry,
        )
        self.first_token = self._seconds("time_to_first_token", "From arrival to the first token.")
        self.inter_token = self._seconds("inter_token", "Between the tokens of a sequence.")
        self.duration = self._seconds("request", "From arrival to the end of a generated reply.")

    def _seconds(self, name: str, description: str) -> Histogram:
        name = f"sluice_{name}_seconds"
        return Histogram(name, description, buckets=_SECONDS, registry=self.registry)


class _EngineCollector(Collector):
    def __init__(self, engine: _core.Engine, monitor: Monitor) -> None:
        self._engine = engine
        self._monitor = monitor

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for field, (name, description) in _GAUGES.items():
            yield GaugeMetricFamily(f"sluice_{name}", description, getattr(stats, field))
        for field, description in _COUNTERS.items():
            yield CounterMetricFamily(f"sluice_{field}", description, getattr(stats, field))
        load = CounterMetricFamily(
            "sluice_expert_tokens", "Tokens routed to each expert.", labels=["layer", "expert"]
        )
        for layer, counts in enumerate(self._monitor.expert_load):
            for expert, tokens in enumerate(counts):
                load.add_metric([str(layer), str(expert)], tokens)
        yield load
