"""Perplexity, and how far one model's predictions are from another's."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]

_ROWS_AT_ONCE = 16  # keeps the float64 copies of a large vocabulary small


def cut_windows(tokens: Sequence[int], start: Sequence[int], length: int) -> list[list[int]]:
    """Windows of up to `length` tokens, each beginning with `start`, that have one to predict."""
    step = length - len(start)
    windows = ([*start, *tokens[first : first + step]] for first in range(0, len(tokens), step))
    return [window for window in windows if len(window) > 1]


def _log_softmax(logits: Logits) -> NDArray[np.float64]:
    logprobs = logits.astype(np.float64)
    logprobs -= logprobs.max(axis=1, keepdims=True)
    logprobs -= np.log(np.exp(logprobs).sum(axis=1, keepdims=True))
    return logprobs


def _mean_and_error(values: Iterable[float]) -> tuple[float, float]:
    array = np.fromiter(values, np.float64)
    return float(array.mean()), float(array.std() / math.sqrt(len(array)))


@dataclass
class Scores:
    """One entry for each predicted token. The last three stay empty without a reference."""

    losses: list[float] = field(default_factory=list)
    reference_losses: list[float] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    agreements: list[bool] = field(default_factory=list)

    def add(self, window: Sequence[int], logits: Logits, reference: Logits | None = None) -> None:
        """Row i of the logits predicts `window[i + 1]`."""
        for first in range(0, len(window) - 1, _ROWS_AT_ONCE):
            following = window[first + 1 : first + 1 + _ROWS_AT_ONCE]
            rows, chosen = slice(first, first + len(following)), (range(len(following)), following)
            own = _log_softmax(logits[rows])
            self.losses += (-own[chosen]).tolist()
            if reference is not None:
                other = _log_softmax(reference[rows])
                self.reference_losses += (-other[chosen]).tolist()
                self.divergences += (np.exp(other) * (other - own)).sum(axis=1).tolist()
                self.agreements += (own.argmax(axis=1) == other.argmax(axis=1)).tolist()

    def summary(self) -> dict[str, float]:
        result = {"tokens": len(self.losses), "perplexity": math.exp(np.mean(self.losses))}
        if not self.divergences:
            return result
        change, change_error = _mean_and_error(np.subtract(self.losses, self.reference_losses))
        divergence, divergence_error = _mean_and_error(self.divergences)
        return result | {
            "reference_perplexity": math.exp(np.mean(self.reference_losses)),
            "perplexity_ratio": math.exp(change),
            "perplexity_ratio_error": math.exp(change) * change_error,
            "mean_kl": divergence,
            "mean_kl_error": divergence_error,
            "p99_kl": float(np.quantile(self.divergences, 0.99)),
            "top1_agreement": float(np.mean(self.agreements)),
        }
