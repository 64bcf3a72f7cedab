"""Inference for Qwen3.5-class models. The names below are the whole public interface."""

from sluice import moe
from sluice.api import LLM
from sluice.errors import (
    CheckpointError,
    DeviceError,
    Error,
    PlanError,
    QueueFullError,
    RequestError,
)
from sluice.options import SamplingParams, StructuredOutputsParams
from sluice.outputs import CompletionOutput, Logprob, RequestOutput, ToolCall
from sluice.placement import write_placement

__all__ = [
    "LLM",
    "CheckpointError",
    "CompletionOutput",
    "DeviceError",
    "Error",
    "Logprob",
    "PlanError",
    "QueueFullError",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "ToolCall",
    "moe",
    "write_placement",
]
