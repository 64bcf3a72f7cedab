"""The wire formats, written with ml_dtypes."""

import ml_dtypes
import numpy as np

F32 = np.float32
ELEMENTS = {
    "int8": (np.int8, 127),
    "fp8": (ml_dtypes.float8_e4m3fn, 448),
    "mxfp8": (ml_dtypes.float8_e4m3fn, 448),
    "mxfp4": (ml_dtypes.float4_e2m1fn, 6),
}


def decoded(wire, row):
    """The values that arrive when this row is sent."""
    rounded = np.pad(row, (0, -len(row) % 32)).astype(ml_dtypes.bfloat16)
    values = rounded.astype(F32)
    if wire == "bf16":
        return values[: len(row)]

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
    return (codes.astype(F32) * scales.astype(F32)).ravel()[: len(row)]
