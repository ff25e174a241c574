"""How runtimes turn one tensor's codes into another's, as kernels that exist anyway."""

from __future__ import annotations

import numpy as np

from qtool.errors import InputError
from qtool.ops.base import Encoding, Loading
from qtool.ops.gemm import Stage, Variant, fixed_point
from qtool.ops.quantize import Quantize
from qtool.ops.rule import Rule
from qtool.ops.runtimes import Requantize
from qtool.types.table import INT32, UINT16

FORMULAS: dict[Requantize, str] = {
    "float": "dequantize, quantize",
    "acl-cl": "even(q/s' + (zo - c))",
    "acl-neon": "even(q*r' + (zo - c))",
    "acl-20.08": "even(q*r' + (zo - trunc(c)))",
    "double": "the double stage on q - zi",
    "double-up": "the double-up stage on q - zi",
    "xnnpack": "(((q - zi) * even(256 * si/so) + 128) >> 8) + zo",
}


def compute_library(
    kind: Requantize, source: Loading, encoding: Encoding, scale: float, rule: Rule
) -> tuple[Quantize, float]:
    """An op that quantizes the bare codes with a combined offset, and its scale `s' = so / si`."""
    assert encoding.offset is not None
    si, zi, so, zo = np.array([source.scale, source.offset, scale, encoding.offset], np.float32)
    with np.errstate(all="ignore"):
        ratio, c = so / si, zi * si / so
    if not (0 < ratio < np.inf and np.isfinite(c)):
        raise InputError(f"the scales {si:g} and {so:g} are too far apart for this runtime")
    before, after = rule._replace(offset="before"), rule._replace(offset="after")
    rule, offset = before, zo - (np.trunc(c) if kind == "acl-20.08" else c)
    if kind == "acl-neon" and encoding.dtype is UINT16:
        rule, offset = after, zo - np.rint(c)
    elif kind == "acl-neon" and si == so:
        rule, offset = after, zo - zi
    return Quantize(Loading(source.dtype), encoding._replace(offset=float(offset)), rule), float(
        ratio
    )


def fixed_point_stage(kind: Requantize, source: Loading, encoding: Encoding, scale: float) -> Stage:
    """An output stage whose accumulators are `q - zi`."""
    assert encoding.offset is not None
    variant: Variant = "double" if kind == "double" else "double-up"
    multiplier, shift = fixed_point(source.scale / scale)
    if shift < (-22 if kind == "xnnpack" else -30):
        raise InputError(
            f"the scales {source.scale:g} and {scale:g} are too far apart for this runtime"
        )
    if kind == "xnnpack":  # with a shift of -23, the single stage is (a * m + 2^7) >> 8
        multiplier = int(np.rint(np.float32(source.scale) / np.float32(scale) * 256))
        variant, shift = "single", -23
    bias, m, n = (np.array([v], INT32.storage) for v in (-source.offset, multiplier, shift))
    target = encoding.dtype
    limits = int(target.lowest), int(target.highest)
    return Stage(source.dtype, target, variant, bias, m, n, int(encoding.offset), *limits)
