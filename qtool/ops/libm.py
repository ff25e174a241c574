"""`expf` and `logf` as glibc, musl and newlib compute them, which is not always the nearest float.

Reference kernels call these two, so their last bits are a part of some rules. Both work in float64
with a small table and a cubic, and round once at the end.
"""

from __future__ import annotations

import math

import numpy as np

from qtool.types.dtype import NDArray


def _from_hex(text: str) -> NDArray:
    return np.array([float.fromhex(word) for word in text.split()])


_TWO_TO_THE = np.append(_from_hex("1.c6af84b912394p-5 1.ebfce50fac4f3p-3 1.62e42ff0c52d6p-1"), 1)
_LOG_OF_ONE_PLUS = np.append(
    _from_hex("-1.00ea348b88334p-2 1.5575b0be00b6ap-2 -1.ffffef20a4123p-2"), [1, 0]
)
# The reciprocals of the centres of 16 stretches, from 0.7 to 1.4.
_RECIPROCALS = _from_hex(
    "1.661ec79f8f3be 1.571ed4aaf883d 1.49539f0f010b0 1.3c995b0b80385 1.30d190c8864a5 "
    "1.25e227b0b8ea0 1.1bb4a4a1a343f 1.12358f08ae5ba 1.0953f419900a7 1 1.e608cfd9a47acp-1 "
    "1.ca4b31f026aa0p-1 1.b2036576afce6p-1 1.9c2d163a1aa2dp-1 1.886e6037841edp-1 1.767dcf5534862p-1"
)


def expf(x: NDArray) -> NDArray:
    """Split `x / ln 2` into whole 32nds and a rest, whose power of two the cubic gives."""
    exponent = np.clip(x, -110, 90).astype(np.float64) / math.log(2)
    whole = np.rint(exponent * 32) / 32
    return np.asarray(np.exp2(whole) * np.polyval(_TWO_TO_THE, exponent - whole), np.float32)


def logf(x: NDArray) -> NDArray:
    """Split x into a power of two, the centre of its stretch, and a factor near 1."""
    fraction, exponent = np.frexp(x.astype(np.float32))
    is_low = fraction < 0.69921875
    fraction, exponent = np.where(is_low, 2 * fraction, fraction), exponent - is_low
    reciprocal = _RECIPROCALS[(fraction.view(np.int32) - 0x3F330000) >> 19 & 15]
    near = np.polyval(_LOG_OF_ONE_PLUS, fraction * reciprocal - 1)
    result = exponent * math.log(2) - np.log(reciprocal) + near
    return np.where((x > 0) & np.isfinite(x), result, np.log(x)).astype(np.float32)
