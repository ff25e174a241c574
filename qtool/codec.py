"""Stored bits to NumPy values and back, for every type in the table."""

from __future__ import annotations

from functools import cache

import numpy as np

from qtool.dtypes import BFLOAT16, DType, NDArray


def decode(data: NDArray, dtype: DType, count: int) -> NDArray:
    """The first `count` values in flat stored `data`, exactly, as `dtype.widened`."""
    if dtype.kind == "bool":
        return np.not_equal(data.view(np.uint8), 0)
    if dtype.in_numpy:
        return data
    if dtype is BFLOAT16:
        return (data.astype(np.uint32) << 16).view(np.float32)
    if dtype.bits == 4:
        data = np.stack([data & 15, data >> 4], axis=-1).reshape(-1)[:count]
    return _values(dtype).take(data)


def encode(values: NDArray, dtype: DType) -> NDArray:
    """Flat stored data for `values`, each of which `dtype` holds exactly."""
    values = values.reshape(-1)
    if dtype.is_float:
        return _pack(_float_bits(values, dtype), dtype).view(dtype.storage)
    if dtype.kind == "exponent":
        return np.asarray(np.frexp(values)[1] + 126, np.uint8)
    return _pack(values.astype(dtype.widened), dtype)


def round_float(values: NDArray, dtype: DType) -> NDArray:
    """Float64 `values` rounded to `dtype`'s precision, ties to even, with no upper limit."""
    exponent = np.maximum(np.frexp(values)[1] - 1, dtype.min_exponent) - dtype.mantissa_bits
    return np.asarray(np.ldexp(np.rint(np.ldexp(values, -exponent)), exponent))


@cache
def highest_code(dtype: DType) -> int:
    """The bits of a float type's largest finite value."""
    return int(_float_bits(np.array([dtype.highest]), dtype)[0])


def quiet_nan(dtype: DType) -> int:
    """The bits of the one NaN that qtool writes."""
    magnitude = (1 << (dtype.bits - 1)) - 1
    if dtype.specials == "nan":
        return magnitude
    return magnitude & ~((1 << (dtype.mantissa_bits - 1)) - 1)


def _pack(codes: NDArray, dtype: DType) -> NDArray:
    if dtype.bits != 4:
        return codes
    nibbles = np.append(codes.view(np.uint8) & 15, np.zeros(codes.size % 2, np.uint8))
    return np.asarray(nibbles[0::2] | nibbles[1::2] << 4)


def _float_bits(values: NDArray, dtype: DType) -> NDArray:
    unsigned = np.dtype(f"u{dtype.storage.itemsize}")
    if dtype.in_numpy:
        bits = values.astype(dtype.storage).view(unsigned)
    elif dtype is BFLOAT16:
        bits = (values.astype(np.float32).view(np.uint32) >> 16).astype(unsigned)
    else:
        sign = 1 << (dtype.bits - 1)
        bits = np.searchsorted(_values(dtype)[:sign], np.abs(values)).astype(unsigned)
        bits[np.signbit(values)] |= sign
    if dtype.specials != "none":
        bits[np.isnan(values)] = quiet_nan(dtype)
    return bits


@cache
def _values(dtype: DType) -> NDArray:
    """The value of every code of a type of 8 bits or fewer."""
    codes = np.arange(1 << dtype.bits)
    if dtype.is_integer:
        return np.where(codes > dtype.highest, codes - codes.size, codes).astype(dtype.widened)
    if dtype.kind == "exponent":
        return np.append(np.ldexp(1.0, codes[:-1] - 127), np.nan).astype(np.float32)
    one = 1 << dtype.mantissa_bits
    exponent, mantissa = np.divmod(codes[: codes.size // 2], one)
    significand = np.where(exponent > 0, mantissa + one, mantissa) / one
    values = np.ldexp(significand, np.maximum(exponent - 1, 0) + dtype.min_exponent)
    special = values > dtype.highest
    values[special] = np.where(mantissa[special] == 0, np.inf, np.nan)
    return np.concatenate([values, -values]).astype(np.float32)
