"""Constraints on an answer, enforced with a mask for each token.

Only `compiler` and the modules that it uses import llguidance.
"""

from sluice.text.grammar.constraints import (
    CallsOrJson,
    Constraint,
    JsonAnswer,
    StrictCalls,
    ToolCalls,
)
from sluice.text.grammar.guide import Grammar, Guide

__all__ = [
    "CallsOrJson",
    "Constraint",
    "Grammar",
    "Guide",
    "JsonAnswer",
    "StrictCalls",
    "ToolCalls",
]
