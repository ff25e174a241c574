"""Hard values for kernels: every code, midpoints and their neighbours, the ends of each type."""

import ml_dtypes
import numpy as np

from qtool.types import table as dtypes
from qtool.types.table import FLOAT32

SPECIALS = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-38, -1e-45, 2.0**31]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def stored(values, dtype, rounded=False):
    """Stored data for `values_of` a type; or with `rounded`, for any floats."""
    if rounded:
        with np.errstate(all="ignore"):
            near = values if dtype.in_numpy else dtype.as_float.round(values)
            return dtype.encode(near)
    return dtype.repack(values) if dtype.packed else values.view(dtype.storage)


def neighbours(values):
    """Floats of both signs, with the next one on either side."""
    around = [np.nextafter(values, values.dtype.type(side)) for side in (-np.inf, np.inf)]
    return np.concatenate([sign * v for v in (values, *around) for sign in (1, -1)])


def midpoints(dtype):
    """The float64 midpoints of a narrow float type, and the one at which it overflows."""
    codes = np.arange(1 << (dtype.bits - 1), dtype=f"u{dtype.storage.itemsize}")
    with np.errstate(invalid="ignore"):
        values = dtype.decode(stored(codes, dtype), codes.size).astype(np.float64)
    values = values[np.isfinite(values)]
    return np.append((values[1:] + values[:-1]) / 2, 1.5 * values[-1] - values[-2] / 2)


def probes(values):
    """Each finite value, each midpoint, and the float32 neighbours of both."""
    values = np.unique(values[np.isfinite(values)]).astype(np.float64)
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2]).astype(np.float32)
    near = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    return near[np.abs(near) <= values[-1]]


def values_of(rng, dtype):
    """One item per value: all bit patterns of a type of 16 bits or fewer, else hard ones."""
    if dtype.bits <= 16:
        return np.arange(1 << dtype.bits, dtype=f"u{dtype.storage.itemsize}")
    noise = rng.integers(0, 256, 600 * dtype.storage.itemsize, np.uint8).view(dtype.storage)
    if dtype.is_integer:
        # Powers of two, and above each the midpoints of every float precision.
        marks = [
            (1 << power) + (odd << power >> digits)
            for power in range(65)
            for digits in (3, 4, 8, 11, 24, 53)
            for odd in (0, 1, 3)
        ]
        near = {sign * (mark + step) for mark in marks for step in (-1, 0, 1) for sign in (1, -1)}
        inside = sorted(n for n in near if dtype.lowest <= n <= dtype.highest)
        return np.concatenate([np.array(inside, dtype.storage), noise])
    powers = 2.0 ** np.arange(66)
    marks = [np.arange(20) / 2, powers, powers - 0.5, powers + 0.5, powers - 1, np.array(SPECIALS)]
    marks += [
        midpoints(row) for row in dtypes.QUANTIZED_TYPES if row.is_float and not row.block_size
    ]
    marks += [np.ldexp([[1], [1.5]], [-129, -128, -127, -126, -125, 126, 127]).ravel()]  # of e8m0
    marks += [midpoints(row)[::-97] for row in (dtypes.FLOAT16, dtypes.BFLOAT16)]
    marks += [np.ldexp([1, 3, 2**24 + 1, 2**24 + 3, 2**25 - 1], e) for e in (-150, -25, 0, 103)]
    with np.errstate(all="ignore"):
        marks = neighbours(np.concatenate(marks).astype(dtype.storage))
    return np.concatenate([marks, noise, rng.normal(0, 200, 300).astype(dtype.storage)])


def integers(rng, dtype, count, typical=2**31):
    """Integers up to about `typical`, among them the type's ends and many that lead to ties."""
    values = rng.integers(max(dtype.lowest, -typical), min(dtype.highest, typical) + 1, count)
    if dtype.bits == 32:
        zeros = rng.integers(0, typical.bit_length(), count)
        values = values >> zeros << zeros
    ends = rng.choice([dtype.lowest, dtype.highest, 0, 1], count)
    return np.where(rng.random(count) < 0.05, ends, values).astype(dtype.storage)


def scales_for(rng, dtype, count):
    """Stored scales: powers of two, ordinary ones, and now and then the ends of their type."""
    if dtype.bits == 8:
        low, high = (0, 255) if dtype is dtypes.E8M0 else (1, 127)
        return rng.integers(low, high, count, np.uint8)
    scales = 2.0 ** rng.integers(-10, 4, count) * np.where(
        rng.random(count) < 0.3, 1, rng.uniform(1, 2, count)
    )
    tiny = 2.0 ** (dtype.as_float.min_exponent - dtype.as_float.mantissa_bits)
    ends = rng.choice([tiny, 5 * tiny, 2.0**dtype.as_float.min_exponent, dtype.highest], count)
    return stored(np.where(rng.random(count) < 0.06, ends, scales), dtype, rounded=True)


def signed(rng, scales, dtype):
    """Stored scales as other programs write them: some negative, and a few zero."""
    if dtype is dtypes.E8M0:
        return scales
    factors = rng.choice([1, 1, 1, -1, -1, 0], scales.size)
    return dtype.encode(dtype.decode(scales, scales.size) * factors)


def floats(rng, source, dtype, scale):
    """Stored input whose quotients by each `scale` lie on and beside the midpoints of `dtype`."""
    count = scale.size
    if source.quantized:
        return stored(rng.choice(values_of(rng, source), count), source)
    if dtype.is_float:
        quotient = rng.choice(midpoints(dtype), count) * rng.choice([1, -1], count)
    else:
        quotient = rng.integers(-(2**dtype.bits) - 4, 2**dtype.bits + 4, count)
        quotient = (quotient >> rng.integers(0, dtype.bits, count)) / 2
    with np.errstate(all="ignore"):
        bits = (quotient * scale).astype(FLOAT32.storage).view(np.int32)
        values = (bits + rng.integers(-2, 3, count, np.int32) * (bits << 1 != 0)).view(np.float32)
        values = values.astype(np.float64) * rng.choice([1, 1, 1 + 2.0**-24, 0.83], count)
    if rng.random() < 0.6:  # the rest leave a kernel's path for ordinary values a turn
        values = np.where(rng.random(count) < 0.02, rng.choice(SPECIALS, count), values)
    return stored(values, source, rounded=True)


def _per_block(rng, blocks, magnitudes):
    """Normal values, with one of `magnitudes` for each block; some blocks have a single sign."""
    size = blocks.max() + 1
    values = rng.normal(size=blocks.size).clip(-3, 3) + rng.choice([0, 0, 3, -3], size)[blocks]
    return values / 6 * rng.choice(magnitudes, size)[blocks]


def _sprinkled(rng, blocks, special):
    values = _per_block(rng, blocks, [1.0])
    values[rng.integers(values.size, size=3)] = special
    return values


# Float64 data from which to choose scales, given each value's block. The count is prime, so that
# cycling through them meets every other switch.
FIT_STYLES = {
    "normal": lambda rng, blocks: _per_block(rng, blocks, [0.02, 1, 300]),
    "dead": lambda rng, blocks: _per_block(rng, blocks, [0, 1e-6, 7e-16, 1e-38, 1e-44, 1]),
    "tiny": lambda rng, blocks: _per_block(rng, blocks, [1e-38]),
    "huge": lambda rng, blocks: rng.choice([3e38, -3e38, 1e37, 1], blocks.size),
    "ties": lambda rng, blocks: rng.integers(-14, 15, blocks.size) / 2,
    "nan": lambda rng, blocks: _sprinkled(rng, blocks, np.nan),
    "infinite": lambda rng, blocks: _sprinkled(rng, blocks, pick(rng, [np.inf, -np.inf, 1e4])),
}


def every_numpy_code(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
