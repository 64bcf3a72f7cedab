"""The C++ API, bound in src/bindings/module.cc and documented in include/sluice/."""

import enum
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

class EngineOptions:
    device: str
    threads: int | None
    quantize: str
    cache_memory: str | None
    max_model_len: int | None
    max_num_seqs: int | None
    max_num_batched_tokens: int | None
    enable_prefix_caching: bool
    inter_token_latency_ms: int | None
    max_queued_requests: int | None
    num_speculative_tokens: int | None
    ep_size: int | None
    moe: str
    dispatch_mode: str
    dispatch_dtype: str
    expert_placement: str | None
    hf_overrides: str | None
    gpu_memory_utilization: float | None

class SamplingParams:
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    max_tokens: int | None
    stop_token_ids: list[int]
    ignore_eos: bool
    logit_bias: dict[int, float]
    logprobs: int | None
    prompt_logprobs: int | None

class Thinking:
    start: int
    end: int
    open: bool
    budget: int | None
    before_end: list[int]
    def __init__(
        self, start: int, end: int, open: bool, budget: int | None, before_end: Sequence[int]
    ) -> None: ...

class Request:
    thinking: Thinking | None
    guided: bool
    interactive: bool
    grammar_triggers: list[int]
    cache_salt: int
    def __init__(self, prompt: Sequence[int], params: SamplingParams) -> None: ...

class FinishReason(enum.Enum):
    NONE = 0
    STOP = 1
    LENGTH = 2
    CANCELLED = 3
    ERROR = 4

class Logprobs:
    logprob: float
    top: list[tuple[int, float]]

class Output:
    index: int
    tokens: list[int]
    finish_reason: FinishReason
    error: str
    logprobs: list[Logprobs]
    prompt_logprobs: list[Logprobs]
    cached_tokens: int
    matched_tokens: int
    queue_seconds: float
    wants_mask: bool

class Stats:
    running: int
    waiting: int
    steps: int
    step_seconds: float
    computed_tokens: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    preemptions: int
    drafted_tokens: int
    accepted_tokens: int
    pages: int
    used_pages: int
    cached_pages: int
    slots: int
    used_slots: int
    cached_slots: int
    failure: str

class Doorbell:
    def fileno(self) -> int: ...
    def take(self) -> list[int]: ...

class Stream:
    def next(self, timeout: timedelta) -> list[Output]: ...
    def cancel(self, index: int) -> None: ...
    def allow(self, index: int, mask: bytes) -> None: ...
    def allow_any(self, index: int) -> None: ...

class Engine:
    def __init__(
        self, model: str, options: EngineOptions, progress: Callable[[int, int], None]
    ) -> None: ...
    def submit(
        self, requests: Sequence[Request], doorbell: Doorbell | None = None, key: int = 0
    ) -> Stream: ...
    def stats(self) -> Stats: ...
    def max_model_len(self) -> int: ...
    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]: ...
    def expert_load(self) -> list[list[int]]: ...
    def vocab_size(self) -> int: ...
    def plan_json(self) -> str: ...
    def close(self) -> None: ...

def launcher_rank(options: EngineOptions) -> int: ...
def plan_json(model: Path, options: EngineOptions) -> str: ...
def quantize_checkpoint(
    source: Path, out: Path, to: str, rotate: bool, progress: Callable[[int, int], None]
) -> None: ...

class Imbalance:
    before: float
    after: float

def write_placement(
    file: Path, load: Sequence[Sequence[int]], ep_size: int, redundant: int
) -> Imbalance: ...

class BenchmarkOptions:
    model: Path
    shape: str
    layers: int | None
    prefill: int
    decode: int
    depth: int
    batch: int
    repeat: int
    profile: bool

def run_benchmarks(
    benchmarks: list[BenchmarkOptions], options: EngineOptions, progress: Callable[[int, int], None]
) -> list[str]: ...

class OpCheck:
    name: str
    error: float
    limit: float
    failure: str
    passed: bool

class SelftestReport:
    device: str
    facts: str
    checks: list[OpCheck]

def draft_logits(model: Path, options: EngineOptions, tokens: list[int]) -> list[float]: ...
def run_selftest(options: EngineOptions) -> SelftestReport: ...

class MoeOptions:
    threads: int | None
    quantize: str
    moe: str
    dispatch_mode: str
    dispatch_dtype: str
    max_num_batched_tokens: int

class Tensor:
    shape: list[int]
    def __init__(self, name: str, array: object, holds_bf16: bool) -> None: ...

class MoeGroup:
    def __init__(self, options: MoeOptions) -> None: ...
    @staticmethod
    def join(
        name: str, rank: int, size: int, options: MoeOptions, timeout: timedelta
    ) -> MoeGroup: ...
    @staticmethod
    def join_mpi(communicator: int, options: MoeOptions) -> MoeGroup: ...
    def rank(self) -> int: ...
    def size(self) -> int: ...
    def local_experts(self, experts: int) -> tuple[int, int]: ...
    def pack(
        self,
        experts: int,
        top_k: int,
        routed: Sequence[tuple[Tensor, Tensor | None]],
        shared: Sequence[tuple[Tensor, Tensor | None]] | None,
    ) -> int: ...
    def dispatch_ffn_combine(
        self,
        layer: int,
        hidden: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        shared_weights: Tensor | None,
        out: NDArray[np.float32],
    ) -> None: ...
    def refuse(self, reason: str) -> None: ...

class MoeBenchmarkOptions:
    hidden_size: int
    width: int
    shared_width: int
    experts: int
    top_k: int
    ranks: list[int]
    tokens: list[int]
    skew: list[float]
    link: float
    repeat: int
    trace: bool

def run_moe_benchmark(benchmark: MoeBenchmarkOptions, options: MoeOptions) -> str: ...
def replace_file(file: Path, content: str) -> None: ...
def through_wire(format: str, row: Sequence[float]) -> tuple[bytes, list[float]]: ...
