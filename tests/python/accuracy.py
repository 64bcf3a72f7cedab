"""How far logits are from a float32 reference, and how far rounding alone may take them."""

from dataclasses import dataclass

import numpy as np

from synthetic.configs import EOS


@dataclass(frozen=True)
class Distance:
    """Pooled over positions, since rounding may swap two near-tied experts at any one of them."""

    relative_l2: float
    top1_agreement: float
    logprob_error: float  # the mean absolute error, at the tokens that really follow

    def within(self, limit):
        return (
            self.relative_l2 <= limit.relative_l2
            and self.top1_agreement >= limit.top1_agreement
            and self.logprob_error <= limit.logprob_error
        )


# About twice what transformers itself loses on tiny random Qwen3.5 models when it rounds its
# activations to BF16, or to INT8 per token.
BF16_LIMIT = Distance(0.04, 0.93, 0.08)
W8A8_LIMIT = Distance(0.055, 0.90, 0.12)


def random_tokens(length, seed=0):
    return np.random.default_rng([length, seed]).integers(EOS, size=length).tolist()


# Shorter than the convolution, a little over a page, and many pages.
PROMPTS = [random_tokens(length) for length in (1, 2, 67, 381)]


def next_token_logprobs(logits, tokens):
    shifted = logits[:-1].astype(np.float64) - logits[:-1].max(axis=1, keepdims=True)
    chosen = shifted[np.arange(len(tokens) - 1), tokens[1:]]
    return chosen - np.log(np.exp(shifted).sum(axis=1))


def relative_l2(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def distance(actual, expected, prompts=PROMPTS):
    """Each argument has one entry per prompt."""
    logprobs = [
        np.concatenate(list(map(next_token_logprobs, logits, prompts)))
        for logits in (actual, expected)
    ]
    actual, expected = np.concatenate(actual), np.concatenate(expected)
    assert actual.shape == expected.shape
    return Distance(
        relative_l2(actual, expected),
        float(np.mean(actual.argmax(axis=1) == expected.argmax(axis=1))),
        float(np.mean(np.abs(logprobs[0] - logprobs[1]))),
    )
