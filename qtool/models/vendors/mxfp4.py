"""`quant_method: mxfp4`, as gpt-oss has its experts.

    NAME_blocks  uint8 [E, N, K/32, 16]  two codes a byte, the first in the low bits
    NAME_scales  uint8 [E, N, K/32]      a power of two, as its exponent plus 127

The plain model has NAME as [E, K, N], so its blocks run down the columns.
"""

from __future__ import annotations

from collections.abc import Iterator

from qtool.arrays import Entry
from qtool.formats.record import Retyped
from qtool.models.vendors.parts import Config, StoredWeight, Tensors, part, require_absent, stems
from qtool.models.views import Transposed, Unfolded
from qtool.types.grid import Granularity
from qtool.types.table import E8M0, MXFP4, UINT8


def weights(tensors: Tensors, config: Config) -> Iterator[StoredWeight]:
    for name in stems(tensors, "_blocks", "_scales"):
        names = [f"{name}_blocks", f"{name}_scales"]
        require_absent(tensors, name, names[0])
        blocks = part(tensors, names[0], [UINT8], (None, None, None, 16))
        scales = part(tensors, names[1], [UINT8, E8M0], blocks.shape[:3])
        experts, rows, count = scales.shape
        pairs = Transposed(Retyped(UINT8, (experts, rows, 16 * count), blocks))
        codes = Unfolded(MXFP4, pairs, 4, (0, 1))
        scale = Transposed(Retyped(E8M0, scales.shape, scales))
        yield StoredWeight(Entry(name, codes, Granularity(None, 32, 1), {"scale": scale}), names)
