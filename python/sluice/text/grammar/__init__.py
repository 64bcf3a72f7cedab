"""Constraints on an answer, enforced with a mask for each token.

Only `compiler` and `lark` import llguidance.
"""

from sluice.text.grammar.constraints import CallsOrJson, Constraint, JsonAnswer, ToolCalls
from sluice.text.grammar.guide import Grammar, Guide

__all__ = ["CallsOrJson", "Constraint", "Grammar", "Guide", "JsonAnswer", "ToolCalls"]
