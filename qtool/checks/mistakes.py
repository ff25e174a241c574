"""The table of usual mistakes. Each row changes how a result is computed, or how it is stored."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from qtool.arrays import Header
from qtool.ops.truncation import WRONG_MULTIPLIERS, WrongMultiplier
from qtool.types.dtype import DType, NDArray
from qtool.types.table import TYPES

Change = Mapping[str, Any]


class Mistake(NamedTuple):
    """One row of the table. It is tried on a subject that knows its `change` and its `sought`."""

    kind: str
    text: str
    change: Change
    sought: str | None = None  # a number whose wrong value is searched for


OUTPUT_OFFSET = "the output offset is {found}, not {right}"
INPUT_OFFSET = "the input offset is {found}, not {right}"
NCHW, NHWC = (0, 1, 4, 2, 3), (0, 1, 3, 4, 2)  # of images with one more axis in front
USUAL_ORDERS: dict[tuple[int, ...], str] = {
    (0, 3, 1, 2): " (NCHW for NHWC)",
    (0, 2, 3, 1): " (NHWC for NCHW)",
}


def _blue_first(x: NDArray) -> NDArray:
    """Reverse the last axis of length 3. The first axis counts the examples."""
    colours = [axis for axis in range(1, x.ndim) if x.shape[axis] == 3]
    return np.flip(x, colours[-1]) if colours else x


def _from_zero(x: NDArray, saturates: bool) -> NDArray:
    """Return int8 codes as they are if nothing is taken off pixels from 0 to 255."""
    pixels = x.astype(np.int64) + 128
    return (pixels.clip(max=127) if saturates else pixels).astype(x.dtype) if x.dtype == "i1" else x


def with_stuck_bit(values: NDArray, bit: int, level: int) -> NDArray:
    """Return the values with this bit at this level, if they are integers that have it."""
    if values.dtype.kind not in "iu" or bit >= 8 * values.itemsize:
        return values
    mask = np.left_shift(np.ones((), values.dtype), bit, dtype=values.dtype)
    return np.asarray(values | mask if level else values & ~mask)


# Of each kind, the first row that reproduces a dump is reported.
# fmt: off
PIXELS = [
    Mistake("layout", "the input's channels are reversed: BGR for RGB", {"pixels": _blue_first}),
    Mistake("signedness", "the input's pixels run from 0 to 255: 128 was not taken off",
            {"pixels": partial(_from_zero, saturates=False)}),
    Mistake("signedness", "the input's pixels saturate at 127: 128 was not taken off",
            {"pixels": partial(_from_zero, saturates=True)}),
]

COMPUTED = [
    Mistake("output-offset", OUTPUT_OFFSET, {}, "output_offset"),
    Mistake("output-offset", OUTPUT_OFFSET, {"clamp": "moved"}, "output_offset"),
    Mistake("output-offset", "the output offsets are left out", {"offsets": 0}),
    Mistake("output-offset", "the output offsets have the wrong sign", {"offsets": -1}),
    Mistake("input-offset", INPUT_OFFSET, {}, "input_offset"),
    Mistake("input-offset", f"{INPUT_OFFSET}, though the padding holds {{right}}",
            {"padding_stays": True}, "input_offset"),
    Mistake("input-offset", "the second input's offset is {found}, not {right}", {},
            "second_offset"),
    Mistake("input-offset", "the input offsets are left out", {"input_offsets": 0}),
    Mistake("input-offset", "the input offsets have the wrong sign", {"input_offsets": -1}),
    Mistake("bias", "the bias is left out", {"bias": np.zeros_like}),
    Mistake("bias", "the bias is subtracted", {"bias": np.negative}),
    Mistake("bias", "the bias is added twice", {"bias": lambda b: 2 * b}),
    Mistake("bias", "the bias is cut to 16 bits", {"bias": lambda b: b.astype(np.int16)}),
    Mistake("bias", "the bias saturates at 16 bits", {"bias": lambda b: b.clip(-32768, 32767)}),
    Mistake("bias", "each channel has the bias of the next", {"bias": lambda b: np.roll(b, -1)}),
    Mistake("bias", "each channel has the bias of the one before",
            {"bias": lambda b: np.roll(b, 1)}),
    Mistake("bias", "every channel has the bias of channel 0",
            {"bias": lambda b: np.full_like(b, b[0])}),
    Mistake("bias", "the bias is added after scaling, not before", {"late_bias": True}),
    Mistake("padding", "the padding holds {found}, not the input offset {right}", {}, "padding"),
    Mistake("padding", "the larger half of the padding comes before the image, not after it",
            {"padding_before": lambda total: total - total // 2}),
    Mistake("padding", "all of the padding comes after the image",
            {"padding_before": lambda total: 0}),
    Mistake("padding", "the average counts the padding, as zero codes", {"pool_padding": "zero"}),
    Mistake("padding", "the average counts the padding, as the offset", {"pool_padding": "offset"}),
    Mistake("truncation", "the result is rounded down, not to nearest", {"rounding": "floor"}),
    Mistake("truncation", "the result is truncated toward zero, not rounded",
            {"rounding": "toward-zero"}),
    Mistake("truncation", "the result is truncated toward zero after its offset is added",
            {"rounding": "after-offset"}),
    Mistake("truncation", "the last shift drops its bits, and does not round",
            {"rounding": "last-floor"}),
    Mistake("truncation", "the last shift is a division that truncates toward zero",
            {"rounding": "last-toward-zero"}),
    Mistake("truncation", "the high half of the product is taken without rounding",
            {"rounding": "first-floor"}),
    Mistake("wrap", "the result wraps around, and does not saturate", {"clamp": "none"}),
    Mistake("wrap", "the result wraps around at the top, and does not saturate", {"clamp": "low"}),
    Mistake("wrap", "the result is not clamped to its activation's range", {"clamp": "type"}),
    *(Mistake("wrap", f"the accumulator wraps around at {bits} bits", {"sum_bits": bits})
      for bits in (32, 24, 20, 18, 16)),
    Mistake("layout", "the input is in NCHW order, and is read as NHWC",
            {"image": lambda x: x.transpose(NCHW).reshape(x.shape)}),
    Mistake("layout", "the input is read as NCHW, not NHWC",
            {"image": lambda x: x.reshape(x.transpose(NCHW).shape).transpose(NHWC)}),
    Mistake("layout", "the kernel is turned round", {"weights": lambda w: w[:, ::-1, ::-1]}),
    Mistake("layout", "the kernel's rows and columns are swapped",
            {"weights": lambda w: w.swapaxes(1, 2).reshape(w.shape)}),
    Mistake("layout", "B is read transposed", {"transposed": True}),
    Mistake("signedness", "the input's bits are read as {other_input}", {"other_input": True}),
    Mistake("signedness", "the weights' bits are read with the other signedness",
            {"other_weights": True}),
    Mistake("signedness", "the result saturates as {other}, not as {dtype}", {"clamp": "other"}),
    Mistake("channels", "every channel has the scale of channel 0", {"first_scale": True}),
]

STORED = [
    Mistake("signedness", "the dump holds the right bits, as {other} and not as {dtype}",
            {"recode": "bits"}),
    Mistake("signedness", "the dump holds {other} codes, which are {half} away from {dtype}'s",
            {"recode": "codes"}),
    Mistake("signedness", "the top bit is flipped, as if the codes were {other} and not {dtype}",
            {"recode": "top bit"}),
    Mistake("output-offset", OUTPUT_OFFSET, {}, "added_offset"),
    Mistake("byte-order", "the bytes of each value are swapped", {"swapped": True}),
]

# These are many, so they are tried only where none of the others gives the dump.
SWEPT = [
    *(Mistake("multiplier", text, {"multiplier": text}) for text in WRONG_MULTIPLIERS),
    *(Mistake("multiplier", str(WrongMultiplier(more_shift=more)), {"output_scale": 2.0**more})
      for more in (1, -1, 2, -2, 3, -3, 4, -4)),
    *(Mistake("stuck-bit", f"bit {bit} of the {what} is stuck at {level}",
              {key: partial(with_stuck_bit, bit=bit, level=level)})
      for what, key, bits in (("accumulator", "stuck_sum", 31), ("input", "input", 8),
                              ("weights", "weights", 8))
      for bit in range(bits) for level in (0, 1)),
]

# Where nothing can be fitted, since a layer's own output is unknown, these stand for the fits.
USUAL_FITS = [
    *(Mistake("multiplier", str(wrong), {"multiplier": str(wrong)}) for wrong in (
        WrongMultiplier(16), WrongMultiplier(16, True), WrongMultiplier(16, variant="single"),
        WrongMultiplier(8), WrongMultiplier(more_shift=1), WrongMultiplier(more_shift=-1))),
    Mistake("clamp", "the result is clamped at -127", {"clamp": "narrow"}),
    Mistake("clamp", "the result is clamped at the code 0, not at its offset", {"clamp": "zero"}),
    *(Mistake("input-channels", f"the input's channels after the last whole {block} are left out",
              {"last_channels": block}) for block in (4, 8, 16, 32)),
]
# fmt: on


def other_signedness(dtype: DType) -> DType:
    """Return uint8 for int8, and so on. A type that is no integer stays."""
    if not dtype.is_integer:
        return dtype
    return TYPES[dtype.name[1:] if dtype.is_unsigned else f"u{dtype}"]


def mistake_words(dtype: DType, source: DType | None) -> dict[str, object]:
    """Return what a mistake's text may name, for a result and an input of these types."""
    return {
        "dtype": dtype,
        "other": other_signedness(dtype),
        "half": 1 << dtype.bits - 1,
        "other_input": source and other_signedness(source),
    }


def mistakes_for(result: Header) -> Iterator[Mistake]:
    """Yield the tables, and the orders in which a result of this shape and type could be stored."""
    yield from PIXELS
    yield from STORED
    yield from COMPUTED
    for bits in (8, 16, 32, 64, 128, 256):
        count = bits // result.dtype.bits
        if count > 1 and result.size % count == 0:
            text = f"the {count} values of each {bits}-bit word are in reverse order"
            yield Mistake("byte-order", text, {"reversed": count})
    rank = len(result.shape)
    orders: list[tuple[int, ...]] = [(0, 3, 1, 2)] if rank == 4 else []
    orders += permutations(range(rank)) if rank <= 5 else []
    for order in orders:
        long = [axis for axis in order if result.shape[axis] > 1]
        if long != sorted(long):
            text = f"the dump has the axes in the order {list(order)}{USUAL_ORDERS.get(order, '')}"
            yield Mistake(
                "layout", "the dump is transposed" if rank == 2 else text, {"axes": order}
            )
