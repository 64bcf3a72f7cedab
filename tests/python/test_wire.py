"""The wire formats, value for value against ml_dtypes. The bytes are in tests/cpp/wire_test.cc."""

import ml_dtypes
import numpy as np
import pytest

from sluice.moe import Ffn, Group
from wire_formats import ELEMENTS, F32, decoded


def batches():
    """Rows of one width and magnitude. The first value of each is positive, and its largest."""
    random = np.random.default_rng(0)
    for cols in (1, 31, 32, 33, 100, 2048):
        for magnitude in (1e-20, 1, 1e30):
            spread = np.exp2(random.integers(-12, 2, (4, cols)))
            rows = (random.standard_normal((4, cols)) * spread * magnitude).astype(F32)
            rows[:, 0] = np.abs(rows).max(axis=1)
            yield rows

    every_bf16 = (np.arange(1 << 16, dtype=np.uint32) << 16).view(F32)
    every_bf16 = every_bf16[np.isfinite(every_bf16)]
    # Each block peaks at a format's largest value, so every tie and subnormal is met unscaled.
    for largest in (6, 127, 448):
        within = every_bf16[np.abs(every_bf16) <= largest]
        yield np.insert(np.resize(within, (len(within) // 31 + 1, 31)), 0, largest, axis=1)


def through_expert(rows, wire, peak):
    """Each value that arrives, times a gate that the first value of its row opens."""
    identity = np.eye(rows.shape[1], dtype=F32)[None]
    gate = np.zeros_like(identity)
    gate[:, :, 0] = 1 / peak
    with Group(threads=1, dispatch_dtype=wire) as group:
        expert = group.pack(Ffn(gate, identity, identity), top_k=1)
        return expert(rows, np.zeros((len(rows), 1), int), np.ones((len(rows), 1), F32))


@pytest.mark.parametrize("wire", ["bf16", *ELEMENTS])
def test_experts_get_the_values_of_ml_dtypes(wire, isa):
    for rows in batches():
        expected, peak = np.array([decoded(wire, row) for row in rows]), rows.max()
        result = through_expert(rows, wire, peak)
        # Scaled codes may need more bits than BF16, in which the reference travels, can hold.
        is_exact = np.array_equal(expected.astype(ml_dtypes.bfloat16).astype(F32), expected)
        assert is_exact or wire in ("int8", "fp8")
        reference = through_expert(expected, "bf16", peak)
        np.testing.assert_allclose(result, reference, rtol=0 if is_exact else 2**-6)
        # No value is hidden from that comparison, but for subnormal ones.
        assert np.isfinite(result).all()
        assert (result != 0)[np.abs(expected) > 1e-30].all()
