"""How runtimes turn one tensor's codes into another's, as kernels that exist anyway.

The input's scale and offset are si and zi, and the output's so and zo.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from qtool.errors import InputError
from qtool.ops.base import Loading, Parameters
from qtool.ops.gemm import Stage, Variant, fixed_point
from qtool.ops.quantize import Quantize
from qtool.types.table import UINT16


class Shortcut(NamedTuple):
    """An op on the bare codes, in place of "dequantize, then quantize"."""

    op: Quantize | Stage
    given: Parameters | None = None


class Requantize(NamedTuple):
    formula: str
    shortcut: Callable[[Quantize, float], Shortcut] | None = None  # from the plain op, and so
    takes_rounding: bool = True


def _compute_library(op: Quantize, scale: float, neon: bool = False, cut: bool = False) -> Shortcut:
    """Quantizes the codes with `s' = so / si`, and an offset that takes in `c = zi * si / so`."""
    si, zi, so, zo = np.array([*op.source[1:], scale, op.encoding.offset], np.float32)
    with np.errstate(all="ignore"):
        ratio, c = so / si, zi * si / so
    if not (0 < ratio < np.inf and np.isfinite(c)):
        raise _too_far_apart(op, scale)
    rule, offset = op.rule._replace(offset="before"), zo - (np.trunc(c) if cut else c)
    if neon and op.encoding.dtype is UINT16:
        rule, offset = rule._replace(offset="after"), zo - np.rint(c)
    elif neon and si == so:
        rule, offset = rule._replace(offset="after"), zo - zi
    bare = Quantize(Loading(op.source.dtype), op.encoding._replace(offset=float(offset)), rule)
    return Shortcut(bare, Parameters(np.array([ratio])))


def _fixed_point(op: Quantize, scale: float, variant: Variant) -> Shortcut:
    multiplier, shift = fixed_point(op.source.scale / scale)
    if shift < -30:
        raise _too_far_apart(op, scale)
    return _stage(op, variant, multiplier, shift)


def _eight_bit_fraction(op: Quantize, scale: float) -> Shortcut:
    """Make a stage that computes `(a * m + 2^7) >> 8`: the single one, with a shift of -23."""
    if fixed_point(op.source.scale / scale)[1] < -22:
        raise _too_far_apart(op, scale)
    multiplier = np.rint(np.float32(op.source.scale) / np.float32(scale) * 256)
    return _stage(op, "single", int(multiplier), -23)


def _stage(op: Quantize, variant: Variant, multiplier: int, shift: int) -> Shortcut:
    """Make an output stage whose accumulators are `q - zi`."""
    source, encoding = op.source, op.encoding
    bias, m, n = np.array([[-source.offset], [multiplier], [shift]], np.int32)
    limits = int(encoding.offset or 0), int(encoding.lowest), int(encoding.dtype.highest)
    return Shortcut(Stage(source.dtype, encoding.dtype, variant, bias, m, n, *limits))


def _too_far_apart(op: Quantize, scale: float) -> InputError:
    return InputError(
        f"the scales {op.source.scale:g} and {scale:g} are too far apart for this runtime"
    )


THROUGH_FLOAT = Requantize("dequantize, quantize")
ACL_CL = Requantize("even(q/s' + (zo - c))", _compute_library)
ACL_NEON = Requantize("even(q*r' + (zo - c))", partial(_compute_library, neon=True))
ACL_20_08 = Requantize("even(q*r' + (zo - trunc(c)))", partial(_compute_library, cut=True))
DOUBLE = Requantize("the double stage on q - zi", partial(_fixed_point, variant="double"), False)
DOUBLE_UP = Requantize(
    "the double-up stage on q - zi", partial(_fixed_point, variant="double-up"), False
)
XNNPACK = Requantize("(((q - zi) * even(256 * si/so) + 128) >> 8) + zo", _eight_bit_fraction, False)
