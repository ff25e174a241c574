"""Reads the words of a block as numbers, and finds the type that holds them."""

from __future__ import annotations

import binascii
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qtool.errors import InputError
from qtool.formats.base import ReadOptions
from qtool.formats.text.lines import Block
from qtool.formats.text.spooled import collected
from qtool.storage.disk import Region
from qtool.storage.input_file import InputFile
from qtool.types.dtype import DType, NDArray
from qtool.types.table import FLOAT32, FLOAT64, INT32, INT64, UINT64

ANY_TYPE = (INT32, INT64, UINT64, FLOAT64)  # where nothing says what a file holds
NUMBER = re.compile(r"(?i)[-+]?(0x[\da-f]+|(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)")
UNKNOWN_BITS = "has x or z digits: the simulator never set this value, or did not drive it"
# Words that are no numbers, each with its cause.
_CAUSES = {
    r"(0x[\da-f]*|\d*)[xz][\dxz]*|0x[\da-fxz]*[xz][\da-fxz]*": UNKNOWN_BITS,
    r"@?[\da-f_]+": "has hex digits: name the file .hex, or put 0x before each value",
    r".*\.\.\.": "stands for values that were not printed: save all of them",
    r"<repeats": "stands for values that were not printed: tell gdb to set print repeats 0",
    r"\*": "is no number. If it stands for repeated lines, dump them all (hexdump -v)",
    r"#+|\*+": "stands for a value that was too wide for its column: widen it, and save again",
    r".*": "is no number: correct it, or put # before that line",
}

# A block, and its numbers if `loaded` has read them already.
Parsed = tuple[Block, NDArray | None]


class Misfit(InputError):
    """A number that the type at hand cannot hold, though another may."""


def read_numbers(
    file: InputFile, source: Callable[[DType], Iterable[Parsed]], options: ReadOptions
) -> tuple[DType, Region]:
    """Return the first type that holds all numbers, and their codes. Each try calls `source`."""
    for types in [[options.dtype]] if options.dtype else [options.likely_types, ANY_TYPE]:
        # Where floats are possible, a point marks one. Elsewhere, 3.0 is the integer 3.
        points = not any(dtype.is_float for dtype in types)
        for dtype in types:
            codes = (_codes(*found, dtype, points, bool(options.dtype)) for found in source(dtype))
            try:
                return dtype, collected(file, dtype, codes)
            except Misfit as error:
                misfit = error
    raise InputError(str(misfit))


def loaded(lines: list[str], dtype: DType, delimiter: str | None) -> NDArray | None:
    """Return plain decimal rows of one length as a matrix, and None for any other text."""
    if not dtype.is_float:
        text = "".join(lines)
        if any(mark in text for mark in ".eEnN"):  # an old NumPy would cut 1.5 to 1
            return None
    if lines[0].strip():
        with suppress(ValueError):
            kind = np.float64 if dtype.is_float else np.int64
            return np.loadtxt(lines, kind, None, delimiter, ndmin=2)
    return None


def hex_bytes(block: Block, starts: NDArray, stops: NDArray) -> NDArray:
    """Return the bytes of these hex words as [word, byte], lowest first, or raise ValueError."""
    lengths = stops - starts
    width = int(lengths.max() + lengths.max() % 2)
    digits = sliding_window_view(np.pad(block.characters, (width, 0)), width)[stops]
    for place in range(width - lengths.min()):
        digits[:, place] = np.where(lengths < width - place, ord("0"), digits[:, place])
    return np.frombuffer(binascii.a2b_hex(digits.data), np.uint8).reshape(starts.size, -1)[:, ::-1]


def hex_values(block: Block, starts: NDArray, stops: NDArray) -> NDArray:
    """Return the lowest 64 bits of these hex words, as int64."""
    found = hex_bytes(block, starts, stops)[:, :8]
    values = np.zeros((starts.size, 8), np.uint8)
    values[:, : found.shape[1]] = found
    return values.view(np.int64)[:, 0]


def not_a_number(block: Block, index: int) -> InputError:
    word = block.words[index].lower()
    return block.error(index, next(_CAUSES[form] for form in _CAUSES if re.fullmatch(form, word)))


def _codes(block: Block, values: NDArray | None, dtype: DType, points: bool, told: bool) -> NDArray:
    """Read the block in bulk if all of its words are of one form, and else word by word."""
    if values is None and ("x" in block.text or "X" in block.text):
        values = _all_from_bits(block, dtype)
    elif values is None:
        values = loaded([block.spaced.decode().replace("\n", " ")], dtype, None)
    if values is None:
        numbers = [_number(block, i, dtype, points) for i in range(len(block.words))]
        values = np.array(numbers, np.float64 if dtype.is_float else object)
    values = values.reshape(-1)
    if dtype.is_float:
        values, fits = _rounded(block, values, dtype, told)
    else:
        fits = (values >= dtype.lowest) & (values <= dtype.highest)
    if not fits.all():
        raise block.error(int(np.argmin(fits)), f"does not fit {dtype}", Misfit)
    return dtype.element.encode(values)


def _number(block: Block, index: int, dtype: DType, points: bool) -> float:
    word = block.words[index].lower()
    word = re.sub(r"1\.#(ind|[qs]nan)0*$", "nan", re.sub(r"1\.#inf0*$", "inf", word))
    with suppress(ValueError):
        if word.lstrip("+-").startswith("0x"):
            if dtype.is_float and (word[0] != "0" or len(word) - 2 != -(-dtype.bits // 4)):
                raise block.error(index, f"is not the {dtype.bits} bits of a {dtype}", Misfit)
            value: float = _from_bits(np.array([int(word, 16)], object), dtype).item()
            return value
        if dtype.is_float or word.lstrip("+-").isdecimal():
            return float(word) if dtype.is_float else int(word)
        if float(word).is_integer() and points and (exact := Decimal(word)) == int(exact):
            return int(exact)
        raise block.error(index, f"does not fit {dtype}", Misfit)
    raise not_a_number(block, index)


def _all_from_bits(block: Block, dtype: DType) -> NDArray | None:
    """Return the values of a block whose every word is 0x and up to 8 digits; else None."""
    starts, stops = block.bounds
    digits = stops - starts - 2
    usual = digits == -(-dtype.bits // 4) if dtype.is_float else (digits > 0) & (digits <= 8)
    if starts.size and usual.all():
        zero, letter = block.characters[starts], block.characters[starts + 1] | 32
        if ((zero == ord("0")) & (letter == ord("x"))).all():
            with suppress(ValueError):
                return _from_bits(hex_values(block, starts + 2, stops), dtype)
    return None


def _from_bits(bits: NDArray, dtype: DType) -> NDArray:
    """Return the values with these bits. As int8, 0x80 is -128, and so is printf's 0xffffff80."""
    if dtype.is_float:
        return dtype.element.decode(bits.astype(f"u{dtype.storage.itemsize}")).astype(np.float64)
    for width in (dtype.bits, 32, 64):
        if dtype.lowest < 0 and width >= dtype.bits and (width < 64 or bits.dtype == object):
            bits = np.where(bits >> (width - 1) == 1, bits - (1 << width), bits)
    return bits


def _rounded(block: Block, values: NDArray, dtype: DType, told: bool) -> tuple[NDArray, NDArray]:
    """Return the values in the precision of `dtype`, and whether each fits it.

    Unless the user has `told` the type, one below float32 fits only values that it could print.
    """
    if dtype is FLOAT32:
        # A number that float64 puts on a tie of float32 may lie to either side of it.
        for i in np.flatnonzero(values.view(np.uint64) & (2**29 - 1) == 2**28):
            with suppress(ArithmeticError):
                word = block.spaced[block.bounds[0][i] : block.bounds[1][i]].decode()
                values[i] += int(Decimal(word).compare(Decimal(values[i]))) * abs(
                    np.spacing(values[i])
                )
    with np.errstate(all="ignore"):
        if dtype.in_numpy:
            rounded = values.astype(dtype.storage)
            fits = np.isfinite(rounded)
            fits = fits if fits.all() else fits | ~np.isfinite(values)
        else:
            # The powers of two of e8m0 are not rounded, but they were written as float32.
            rounded = (
                values.astype(np.float32) if dtype.lowest > 0 else dtype.as_float.round(values)
            )
            stored = dtype.element.decode(dtype.element.encode(rounded))
            fits = (stored == rounded) | np.isnan(stored) & np.isnan(values)
        if dtype.bits < 32 and not told:
            wide = rounded.astype(np.float64)
            printed = np.isclose(values, wide, 1e-5, 0, equal_nan=True)
            printed |= np.any([np.round(wide, places) == values for places in range(3, 10)], axis=0)
            printed[~printed] = rounded[~printed].astype("S").astype(np.float64) == values[~printed]
            fits &= printed
    return rounded, fits
