"""Numbers from words and words from numbers, as decimal tables and C arrays have them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cache

import numpy as np

from qtool.arrays import Reader
from qtool.errors import InputError
from qtool.formats.base import ReadOptions
from qtool.formats.text.lines import Block
from qtool.formats.text.spooled import collected
from qtool.storage.disk import Region
from qtool.storage.input_file import InputFile
from qtool.types.dtype import DType, NDArray
from qtool.types.table import FLOAT32, FLOAT64, INT32, INT64, UINT64

ANY_TYPE = (INT32, INT64, UINT64, FLOAT64)  # where nothing says what a file holds
UNKNOWN_BITS = "has x or z digits: the simulator never set this value, or did not drive it"


class Misfit(InputError):
    """A number that the type at hand cannot hold, though another may."""


def read_numbers(
    file: InputFile, source: Callable[[], Iterable[Block]], options: ReadOptions
) -> tuple[DType, Region]:
    """The first type that holds all the numbers, and their codes. `source` may be called again."""
    for types in [[options.dtype]] if options.dtype else [options.likely_types, ANY_TYPE]:
        # Where floats are possible, a point marks one. Elsewhere, 3.0 is the integer 3.
        points = not any(dtype.is_float for dtype in types)
        for dtype in types:
            try:
                return dtype, collected(file, dtype, (_codes(b, dtype, points) for b in source()))
            except Misfit as error:
                misfit = error
    raise InputError(str(misfit))


def _codes(block: Block, dtype: DType, points: bool) -> NDArray:
    try:
        values = np.array(block.words, np.float64) if dtype.is_float else _integers(block)
    except (ValueError, OverflowError):
        numbers = [_number(block, i, dtype, points) for i in range(len(block.words))]
        values = np.array(numbers, np.float64 if dtype.is_float else object)
    if dtype.is_float:
        values, fits = _rounded(block, values, dtype)
    else:
        fits = (values >= dtype.lowest) & (values <= dtype.highest)
    if not fits.all():
        raise block.error(int(np.argmin(fits)), f"does not fit {dtype}", Misfit)
    return dtype.element.encode(values)


def _integers(block: Block) -> NDArray:
    """Plain ones are summed a decimal place at a time, and any others go through `int`."""
    (starts, stops), characters = block.bounds, block.characters
    negative = characters[starts] == ord("-")
    lengths = stops - starts - negative
    digits = characters - np.uint8(ord("0"))
    plain = np.count_nonzero(digits < 10) == lengths.sum()
    if not (plain and lengths.size and lengths.min() > 0 and lengths.max() < 19):
        return np.array(block.words, np.int64)
    values = np.zeros(starts.size, np.int64)
    for place in range(lengths.max(), 0, -1):
        values = 10 * values + digits.take(stops - place, mode="clip") * (place <= lengths)
    return np.where(negative, -values, values)


def _number(block: Block, index: int, dtype: DType, points: bool) -> float:
    word = block.words[index].decode().lower().replace("\N{MINUS SIGN}", "-")
    with suppress(ValueError):
        if word.lstrip("+-").startswith("0x"):
            return _from_bits(block, index, word, dtype)
        if dtype.is_float or word.lstrip("+-").isdecimal():
            return float(word) if dtype.is_float else int(word)
        if float(word).is_integer() and points and (exact := Decimal(word)) == int(exact):
            return int(exact)
        raise block.error(index, f"does not fit {dtype}", Misfit)
    raise not_a_number(block, index)


def _from_bits(block: Block, index: int, word: str, dtype: DType) -> float:
    """0x80 is -128 as int8, and so is 0xffffff80, which printf makes of it."""
    bits = int(word, 16)
    if dtype.is_float:
        if word[0] != "0" or len(word) - 2 != -(-dtype.bits // 4):
            raise block.error(index, f"is not the {dtype.bits} bits of a {dtype}", Misfit)
        return float(dtype.element.decode(np.array([bits], f"u{dtype.storage.itemsize}"))[0])
    for width in (dtype.bits, 32, 64):
        if dtype.lowest < 0 and width >= dtype.bits and bits >> (width - 1) == 1:
            return bits - (1 << width)
    return bits


def not_a_number(block: Block, index: int) -> InputError:
    word = block.words[index].lower()
    if re.fullmatch(rb"(0x[\da-f]*|\d*)[xz][\dxz]*|0x[\da-fxz]*[xz][\da-fxz]*", word):
        return block.error(index, UNKNOWN_BITS)
    if re.fullmatch(rb"@?[\da-f_]+", word):
        return block.error(index, "has hex digits: name the file .hex, or put 0x before each value")
    if word == b"...":
        return block.error(index, "stands for values that were not printed: save all of them")
    return block.error(index, "is no number: correct it, or put # before that line")


def _rounded(block: Block, values: NDArray, dtype: DType) -> tuple[NDArray, NDArray]:
    """The values in the precision of `dtype`, and whether each is within its range."""
    if dtype is FLOAT32:
        # A number that float64 puts on a tie of float32 may lie to either side of it.
        for i in np.flatnonzero(values.view(np.uint64) & (2**29 - 1) == 2**28):
            with suppress(ArithmeticError):
                side = Decimal(block.words[i].decode()).compare(Decimal(values[i]))
                values[i] += int(side) * np.spacing(abs(values[i]))
    with np.errstate(all="ignore"):
        if dtype.in_numpy:
            rounded = values.astype(dtype.storage)
            return rounded, np.isfinite(rounded) | ~np.isfinite(values)
        # The powers of two of e8m0 are not rounded, but they were written as float32.
        rounded = values.astype(np.float32) if dtype.lowest > 0 else dtype.as_float.round(values)
        stored = dtype.element.decode(dtype.element.encode(rounded))
        return rounded, (stored == rounded) | np.isnan(stored) & np.isnan(values)


def spelled(values: NDArray) -> NDArray:
    """Each value as bytes. A float has the fewest digits that read back exactly in its type."""
    if values.dtype.kind == "f" or values.itemsize > 2:
        return values.astype("S")
    return _all_spelled(values.dtype).take(values.view(f"u{values.itemsize}"))


@cache
def _all_spelled(dtype: np.dtype[np.generic]) -> NDArray:
    every = np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}")
    return (every if dtype.kind == "b" else every.view(dtype)).astype("S")


def joined(cells: NDArray, start: int, row: int, between: bytes, after: bytes) -> bytes:
    """The cells from the flat index `start` on, `row` of them to a line that ends with `after`."""
    ends = np.full(cells.size, between, f"S{max(len(between), len(after))}")
    ends[(-1 - start) % row :: row] = after
    parts = [part.view(np.uint8).reshape(cells.size, -1) for part in (cells, ends)]
    characters = np.hstack(parts)
    return bytes(characters[characters != 0].data)


def chunks(values: Reader, step: int = 1 << 16) -> Iterator[tuple[int, NDArray]]:
    """Each chunk's start, and its values."""
    for start in range(0, values.size, step):
        count = min(step, values.size - start)
        yield start, values.dtype.decode(values.chunk(start, count), count)
