"""`quant_method: awq`, version `gemm`. For an N x K weight in G groups, with P codes to a word:

    qweight  int32 [K, N/P]
    qzeros   int32 [G, N/P]
    scales   [G, N]

From its lowest bits up, a word holds the even ones of its P rows, and then the odd ones.

In families with GELU, the activation in an MLP is divided by `act.scales`, and the columns of the
next layer are multiplied by the same. The plain model has neither, so here they cancel.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from qtool.arrays import Entry, Memory, Reader
from qtool.models.vendors import parts
from qtool.models.vendors.parts import Config, StoredWeight, Tensors, Unread, part
from qtool.models.views import Gathered, Transposed, Unfolded
from qtool.types.dtype import NDArray
from qtool.types.grid import Granularity, ceil_div
from qtool.types.table import FLOAT32, INT32, SCALE_TYPES, UINT8

PLACES = {4: (0, 4, 1, 5, 2, 6, 3, 7), 8: (0, 2, 1, 3)}  # of each row's code, by the codes' bits
AFTER_ACTIVATION = ("c_proj", "dense_4h_to_h", "down_proj", "fc_out", "fc2")
_ACTIVATION = re.compile(r"(.*)\.(act|act_fn|activation_fn|gelu_impl)\.scales")


def weights(tensors: Tensors, config: Config) -> Iterator[StoredWeight]:
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    if config.get("backend") == "llm-awq":
        version = "llm-awq"
    if version != "gemm":
        raise Unread(f"it reads the version gemm, not {version!r:.40}")
    dtype = parts.code_type(config.get("bits", config.get("w_bit", 4)))
    places = PLACES[dtype.bits]
    settings = {"group_size": config.get("group_size", config.get("q_group_size", 128))}
    divisors = _divisors(tensors)
    for module in parts.stems(tensors, ".qweight", ".qzeros"):
        names = [f"{module}.qweight", f"{module}.qzeros", f"{module}.scales"]
        parts.require_absent(tensors, f"{module}.weight", names[0])
        words = part(tensors, names[0], [INT32], (None, None))
        width, across = words.shape
        size = parts.group_size(settings, width)
        groups = ceil_div(width, size)
        zeros = part(tensors, names[1], [INT32], (groups, across))
        scales = part(tensors, names[2], SCALE_TYPES, (groups, across * len(places)))
        codes = Unfolded(dtype, Transposed(words), dtype.bits, places)
        offset = Unfolded(UINT8, Transposed(zeros), dtype.bits, places)
        parameters = {"scale": Transposed(scales), "offset": offset}
        entry = Entry(f"{module}.weight", codes, Granularity(None, size, 1), parameters)
        if module in divisors:
            names.append(divisors[module])
            entry = _divided(entry, size, part(tensors, names[-1], SCALE_TYPES, (width,)))
        yield StoredWeight(entry, names)


def _divisors(tensors: Tensors) -> dict[str, str]:
    """Return, for each layer that follows a scaled activation, the name of those scales."""
    found = {}
    for name in tensors:
        if activation := _ACTIVATION.fullmatch(name):
            modules = (f"{activation[1]}.{last}" for last in AFTER_ACTIVATION)
            module = next((each for each in modules if f"{each}.qweight" in tensors), None)
            if module is None:
                raise Unread(f"it finds no quantized layer that follows {name!r:.80}")
            found[module] = name
    return found


def _divided(entry: Entry[Reader], size: int, divisors: Reader) -> Entry[Reader]:
    """Return the weight with each column's scales divided by that column's divisor."""
    groups = Memory.of(np.arange(divisors.size) // size, INT32)
    scale = _Quotients(entry.parameters["scale"], groups, divisors)
    parameters = {"scale": scale, "offset": Gathered(entry.parameters["offset"], groups)}
    return parts.ScatteredEntry(entry.name, entry.values, Granularity(None, 1, 1), parameters)


class _Quotients(Gathered):
    def __init__(self, scales: Reader, groups: Reader, divisors: Reader) -> None:
        super().__init__(scales, groups)
        self.dtype, self.divisors = FLOAT32, divisors

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        scales = self.groups.dtype.decode(super().read(start, count, buffer), count)
        divisors = np.resize(np.roll(self.divisors.values(), -start), count)
        with np.errstate(all="ignore"):  # a scale that is not finite is refused where it is used
            np.divide(scales, divisors, out=buffer, dtype=np.float32)
        return buffer
