"""The wire formats, byte for byte against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

from sluice import _core

F32 = np.float32
ELEMENTS = {
    "int8": (np.int8, 127),
    "fp8": (ml_dtypes.float8_e4m3fn, 448),
    "mxfp8": (ml_dtypes.float8_e4m3fn, 448),
    "mxfp4": (ml_dtypes.float4_e2m1fn, 6),
}


def expected_trip(wire, row):
    """The bytes on the wire, and the values that they stand for."""
    rounded = np.pad(row, (0, -len(row) % 32)).astype(ml_dtypes.bfloat16)
    values = rounded.astype(F32)
    if wire == "bf16":
        return rounded.tobytes(), values[: len(row)]

    element, largest = ELEMENTS[wire]
    if wire.startswith("mx"):
        values = values.reshape(-1, 32)
        _, exponents = np.frexp(np.maximum(np.abs(values).max(axis=1, keepdims=True), 2.0**-130))
        powers = np.maximum(exponents - np.frexp(largest)[1], -127)
        scales = np.ldexp(1.0, powers).astype(ml_dtypes.float8_e8m0fnu)
        scaled = np.ldexp(values, -powers)
    else:
        peak = np.abs(values).max()
        scales = peak / F32(largest)
        scaled = values * (F32(largest) / peak)
    codes = np.clip(np.rint(scaled) if wire == "int8" else scaled, -largest, largest).astype(
        element
    )

    packed = codes.view(np.uint8).ravel()
    if wire == "mxfp4":
        packed = packed[0::2] | packed[1::2] << 4
    decoded = codes.astype(F32) * scales.astype(F32)
    return packed.tobytes() + scales.tobytes(), decoded.ravel()[: len(row)]


def rows():
    random = np.random.default_rng(0)
    for cols in (1, 31, 32, 33, 100, 2048):
        for magnitude in (1e-20, 1, 1e30):
            spread = np.exp2(random.integers(-12, 2, cols))
            yield (random.standard_normal(cols) * spread * magnitude).astype(F32)

    every_bf16 = (np.arange(1 << 16, dtype=np.uint32) << 16).view(F32)
    every_bf16 = every_bf16[np.isfinite(every_bf16)]
    yield every_bf16
    # Each block peaks at a format's largest value, so every tie and subnormal is met unscaled.
    for largest in (6, 127, 448):
        within = every_bf16[np.abs(every_bf16) <= largest]
        yield np.insert(within, np.arange(0, len(within), 31), largest)


@pytest.mark.parametrize("wire", ["bf16", *ELEMENTS])
def test_rows_match_ml_dtypes(wire, isa):
    for row in rows():
        sent, received = _core.through_wire(wire, row.tolist())
        expected_bytes, expected_values = expected_trip(wire, row)
        np.testing.assert_array_equal(bytearray(sent), bytearray(expected_bytes))
        np.testing.assert_array_equal(np.array(received, F32), expected_values)
