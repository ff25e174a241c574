"""`quant_method: gptq`. For an N x K weight in G groups, with P codes to an int32 word:

qweight  [K/P, N]  packed along K, the first code in the low bits
qzeros   [G, N/P]  packed along N; less one, except in the format `gptq_v2`
scales   [G, N]
g_idx    [K]       the group of each column; with `desc_act` they are in activation order
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qtool.arrays import Entry, Reader
from qtool.models.families import family_of
from qtool.models.vendors import parts
from qtool.models.vendors.parts import Config, StoredWeight, Tensors, Unread, part
from qtool.models.views import Mapped, Transposed, Unfolded
from qtool.types.dtype import DType, NDArray
from qtool.types.grid import Granularity, ceil_div
from qtool.types.table import INT32, SCALE_TYPES, UINT8

SUFFIXES = (".qweight", ".qzeros", ".scales", ".g_idx")


def weights(tensors: Tensors, config: Config) -> Iterator[StoredWeight]:
    version = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if config.get("is_marlin_format"):
        version = "marlin"
    if version not in ("gptq", "gptq_v2"):
        raise Unread(f"it reads the formats gptq and gptq_v2, not {version!r:.40}")
    if config.get("pack_dtype", "int32") != "int32":
        raise Unread(f"it reads words of int32, not {config['pack_dtype']!r:.20}")
    parts.code_type(config.get("bits"))
    transposed = family_of({"model_type": config["model_type"]}).transposed
    for module in parts.stems(tensors, ".qweight", ".qzeros", ".g_idx"):
        names = [module + suffix for suffix in SUFFIXES]
        parts.require_absent(tensors, f"{module}.weight", names[0])
        entry = _weight(tensors, module, config, less_one=version == "gptq")
        if config.get("desc_act") or config.get("dynamic") or names[-1] in tensors:
            entry = parts.in_column_order(entry, tensors, names[-1])
        if transposed and module != "lm_head":
            entry = _as_k_by_n(entry, tensors[names[0]])
        yield StoredWeight(entry, [name for name in names if name in tensors])


def _weight(tensors: Tensors, module: str, config: Config, less_one: bool) -> Entry[Reader]:
    words = part(tensors, f"{module}.qweight", [INT32], (None, None))
    if config.get("dynamic"):
        config = _own_settings(tensors, module, words)
    dtype = parts.code_type(config["bits"])
    per_word = 32 // dtype.bits
    rows, width = words.shape[1], words.shape[0] * per_word
    if rows % per_word:
        raise parts.damaged(f"the {rows} rows of {module!r} fill no whole words of zero points")
    size = parts.group_size(config, width)
    groups = ceil_div(width, size)
    scales = part(tensors, f"{module}.scales", SCALE_TYPES, (groups, rows))
    zeros = part(tensors, f"{module}.qzeros", [INT32], (groups, rows // per_word))
    if less_one:
        zeros = _plus_one(zeros, dtype)
    offset = Unfolded(UINT8, Transposed(zeros), dtype.bits, range(per_word))
    codes = _WordsAsCodes(dtype, Transposed(words))
    parameters = {"scale": Transposed(scales), "offset": offset}
    return Entry(f"{module}.weight", codes, Granularity(None, size, 1), parameters)


def _own_settings(tensors: Tensors, module: str, words: Reader) -> Config:
    """Work out a module's own bits and group size from its shapes, as `dynamic` needs."""
    groups, zero_words = part(tensors, f"{module}.qzeros", [INT32], (None, None)).shape
    bits = parts.code_type(32 * zero_words // words.shape[1]).bits
    # If the last group is partial, this size is too small, and g_idx corrects it.
    return {"bits": bits, "group_size": ceil_div(words.shape[0] * 32 // bits, groups)}


def _plus_one(zeros: Reader, dtype: DType) -> Reader:
    """GPTQModel takes the ones from the whole word, so a zero point of 0 borrows from the next."""
    ones = np.uint32(0xFFFFFFFF // int(dtype.highest))
    return Mapped(INT32, zeros.shape, zeros, lambda words: (words.view("u4") + ones).view("i4"))


def _as_k_by_n(entry: Entry[Reader], words: Reader) -> Entry[Reader]:
    """Return the weight as K x N, as GPT-2's layers keep it."""
    dtype = entry.values.dtype
    codes = Unfolded(dtype, words, dtype.bits, range(32 // dtype.bits))
    parameters = {role: Transposed(stored) for role, stored in entry.parameters.items()}
    return Entry(entry.name, codes, entry.granularity._replace(block_axis=0), parameters)


class _WordsAsCodes(Reader):
    """A matrix of words whose codes run along its rows: their bytes are qtool's own packing."""

    def __init__(self, dtype: DType, words: Reader) -> None:
        super().__init__(dtype, (words.shape[0], words.shape[1] * 32 // dtype.bits))
        self.words = words

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        first, skip = divmod(self.dtype.nbytes(start), 4)
        words = self.words.chunk(first, ceil_div(skip + buffer.size, 4))
        return words.view(np.uint8)[skip : skip + buffer.size]
