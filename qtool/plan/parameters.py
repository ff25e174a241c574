"""Scales and offsets that the user or a file gives, checked and in their stored types."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qtool.arrays import Memory, Reader, position
from qtool.errors import InputError
from qtool.plan.parsing import Numbers, as_reader
from qtool.types.dtype import DType, NDArray, Shape
from qtool.types.table import E8M0, FLOAT32, INT32, TYPES, offset_dtype

HELD = 1 << 16  # up to this many values are checked at once; more are checked as they pass
FEW = 1 << 6  # up to this many are always kept in memory


class _Checked(Reader):
    def __init__(
        self, given: Reader, dtype: DType, shape: Shape, check: Callable[[NDArray, int], NDArray]
    ) -> None:
        super().__init__(dtype, shape)
        self.given, self.check = given, check

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        return self.check(self.given.chunk(start, count), start)

    def held(self) -> Reader:
        small = self.size <= HELD
        return Memory(self.dtype, self.shape, self.chunk(0, self.size)) if small else self


def scales(
    values: Numbers, shape: Shape, option: str, dtype: DType = FLOAT32, positive: bool = True
) -> Reader:
    """Return `values` in `shape`, rounded to float32 and then to `dtype`, and finite."""
    given = _fitted(_unpacked(as_reader(values, option)), shape, option)

    def check(data: NDArray, start: int) -> NDArray:
        stored = data if given.dtype is dtype else _rounded(data, given.dtype, dtype)
        # The bits of positive, finite floats are one range of unsigned integers.
        bits = stored.view(f"u{stored.itemsize}")
        least, greatest = (0, 254) if dtype is E8M0 else (1, dtype.as_float.highest_code)
        if bits.min() < least or bits.max() > greatest:
            numbers = dtype.decode(stored, stored.size)
            good = np.isfinite(numbers) & ((numbers > 0) | (not positive))
            if not good.all():
                found = _found(given, data, int(np.argmin(good)), start)
                wanted = "positive and finite" if positive else "finite"
                raise InputError(f"{option} must be {wanted} as a {dtype}, and {found}")
        return stored

    return _Checked(given, dtype, shape, check).held()


def integers(
    values: Numbers, shape: Shape, option: str, lowest: float, highest: float, dtype: DType = INT32
) -> Reader:
    """Return whole numbers within the limits, in `shape`, or 0-d if one serves all."""
    given = _unpacked(as_reader(values, option))
    shape = () if given.size == 1 else shape
    _fitted(given, shape, option)

    def check(data: NDArray, start: int) -> NDArray:
        numbers = given.dtype.decode(data, data.size)
        exact = numbers.astype(np.float64) if given.dtype.is_float else numbers
        good = (exact >= lowest) & (exact <= highest)
        if given.dtype.is_float:
            good &= exact == np.floor(exact)
        if not good.all():
            found = _found(given, data, int(np.argmin(good)), start)
            wanted = f"a whole number from {lowest} to {highest}" if lowest < highest else lowest
            raise InputError(f"{option} must be {wanted} here, and {found}")
        return numbers.astype(dtype.storage, copy=False)

    return _Checked(given, dtype, shape, check).held()


def offsets(
    values: Numbers,
    shape: Shape,
    option: str,
    codes: DType,
    zero: bool = False,
    narrow: bool = False,
) -> Reader:
    """Check the offsets of codes. For int32, for floats and with `zero`, they must be 0."""
    if zero or codes.is_float or codes is INT32:
        integers(values, shape, option, 0, 0).values()
        return Memory.of(0, offset_dtype(codes))
    return integers(
        values, shape, option, codes.lowest + narrow, codes.highest, offset_dtype(codes)
    )


def reals(values: Numbers, shape: Shape, option: str) -> NDArray:
    """Return float64 numbers in `shape`, or 0-d if one serves all."""
    given = as_reader(values, option)
    shape = () if given.size == 1 else shape
    return _fitted(given, shape, option).values().astype(np.float64).reshape(shape)


def constant(offset: Reader) -> int | None:
    """Return what `Encoding.offset` is for these offsets."""
    return int(offset.values()) if offset.shape == () else None


def _unpacked(given: Reader) -> Reader:
    """Unpack offsets that come in a packed type, as ONNX keeps those of packed codes."""
    if not given.dtype.packed:
        return given
    return Memory.of(given.values(), TYPES[given.dtype.widened.name])


def _fitted(given: Reader, shape: Shape, option: str) -> Reader:
    """Accept `shape` itself, with or without axes of length 1, or a flat list as long."""
    if given.dtype.is_bool:
        raise InputError(f"{option} cannot be of type {given.dtype}")
    have, want = ([n for n in lengths if n != 1] for lengths in (given.shape, shape))
    if have == want or have == [int(np.prod(shape))]:
        return given
    if shape == ():
        needs = "one serves here"
    else:
        needs = f"{shape[0]} are needed" if len(shape) == 1 else f"the shape must be {list(shape)}"
    if given.shape == (2,):
        found = _pair(given)
    else:
        found = "has 1 value" if given.size == 1 else f"has {given.size} values"
        if len(given.shape) > 1:
            found += f" of shape {list(given.shape)}"
    if shape == () and option == "--scale":
        needs += "; a list needs --axis or --block-size"
    raise InputError(f"{option} {found}, but {needs}")


def _pair(given: Reader) -> str:
    """Return a hint if two values may be one number with a decimal comma."""
    first, second = given.values().tolist()
    return f"was read as a list of 2 values, {first:g} and {second:g} (a decimal takes a point)"


def _found(given: Reader, data: NDArray, at: int, start: int) -> str:
    value = f"{float(given.dtype.decode(data, data.size)[at]):.10g}"
    if given.size == 1:
        return f"it is {value}"
    if given.shape == (2,):
        return f"it {_pair(given)}"
    return f"of its {given.size} values, {position(start + at, given.shape)} is {value}"


def _rounded(data: NDArray, source: DType, target: DType) -> NDArray:
    with np.errstate(all="ignore"):
        single = source.decode(data, data.size).astype(np.float32)
        if target is FLOAT32:
            return single
        return target.encode(target.as_float.round(single))
