"""`quant_method: awq`, version `gemm`. For an N x K weight in G groups, with P codes to a word:

    qweight  int32 [K, N/P]
    qzeros   int32 [G, N/P]
    scales   [G, N]

From its lowest bits up, a word holds the even ones of its P rows, and then the odd ones.
"""

from __future__ import annotations

from collections.abc import Iterator

from qtool.arrays import Entry
from qtool.models.vendors import parts
from qtool.models.vendors.parts import Config, StoredWeight, Tensors, Unread, part
from qtool.models.vendors.views import Transposed, Unfolded
from qtool.types.grid import Granularity, ceil_div
from qtool.types.table import INT32, SCALE_TYPES, UINT8

PLACES = {4: (0, 4, 1, 5, 2, 6, 3, 7), 8: (0, 2, 1, 3)}  # of each row's code, by the codes' bits


def weights(tensors: Tensors, config: Config) -> Iterator[StoredWeight]:
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    if config.get("backend") == "llm-awq":
        version = "llm-awq"
    if version != "gemm":
        raise Unread(f"it reads the version gemm, not {version!r:.40}")
    dtype = parts.code_type(config.get("bits", 4))
    places = PLACES[dtype.bits]
    for module in parts.stems(tensors, ".qweight", ".qzeros"):
        names = [f"{module}.qweight", f"{module}.qzeros", f"{module}.scales"]
        parts.require_absent(tensors, f"{module}.weight", names[0])
        words = part(tensors, names[0], [INT32], (None, None))
        width, across = words.shape
        size = parts.group_size(config, width)
        groups = ceil_div(width, size)
        zeros = part(tensors, names[1], [INT32], (groups, across))
        scales = part(tensors, names[2], SCALE_TYPES, (groups, across * len(places)))
        codes = Unfolded(dtype, Transposed(words), dtype.bits, places)
        offset = Unfolded(UINT8, Transposed(zeros), dtype.bits, places)
        parameters = {"scale": Transposed(scales), "offset": offset}
        yield StoredWeight(
            Entry(f"{module}.weight", codes, Granularity(None, size, 1), parameters), names
        )
