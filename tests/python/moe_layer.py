"""A small random MoE layer, with tokens for it and its result in float64."""

from dataclasses import dataclass

import numpy as np

from sluice.moe import Ffn, Group

EXPERTS, TOP_K, HIDDEN, WIDTH = 7, 3, 72, 40


def random_ffn(random, *stack, width=WIDTH):
    def matrix(rows, cols):
        return (random.standard_normal((*stack, rows, cols)) / cols**0.5).astype(np.float32)

    return Ffn(matrix(width, HIDDEN), matrix(width, HIDDEN), matrix(HIDDEN, width))


ROUTED = random_ffn(np.random.default_rng(0), EXPERTS)
SHARED = random_ffn(np.random.default_rng(1), width=24)


@dataclass
class Tokens:
    hidden: np.ndarray
    expert_ids: np.ndarray
    weights: np.ndarray
    shared_weights: np.ndarray

    def __getitem__(self, rows):
        return Tokens(*(array[rows] for array in self))

    def __iter__(self):
        return iter(vars(self).values())


def random_tokens(count):
    """Some ids are -1, and some tokens name an expert twice."""
    random = np.random.default_rng(count)
    return Tokens(
        random.standard_normal((count, HIDDEN), np.float32),
        random.integers(-1, EXPERTS, (count, TOP_K)),
        random.random((count, TOP_K), np.float32),
        random.random(count, np.float32),
    )


def exact_result(tokens, shared=SHARED):
    def ffn(gate, up, down):
        gated = tokens.hidden.astype(np.float64) @ gate.T
        return (gated / (1 + np.exp(-gated)) * (tokens.hidden @ up.T)) @ down.T

    total = 0 if shared is None else tokens.shared_weights[:, None] * ffn(*shared)
    for expert, matrices in enumerate(zip(*ROUTED, strict=True)):
        weight = (tokens.weights * (tokens.expert_ids == expert)).sum(axis=1, keepdims=True)
        total = total + weight * ffn(*matrices)
    return total


def result_of_one_rank(tokens, routed=ROUTED, shared=SHARED, **options):
    with Group(threads=1, **options) as group:
        experts = group.pack(routed, top_k=TOP_K, shared=shared)
        return experts(*list(tokens)[: 3 if shared is None else 4])


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
