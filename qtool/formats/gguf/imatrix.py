"""llama-imatrix's two files. Both hold sums of squared inputs, and what to divide them by.

The GGUF one has the float32 tensors NAME.in_sum2 and NAME.counts, with a count for each expert.
The older `.dat` has no signature, and all its integers are int32:

    entry count; for each: name length, name, calls, n, n floats; optionally: chunks, length, text
"""

from __future__ import annotations

import struct

import numpy as np

from qtool.arrays import Entry, Header, Reader
from qtool.errors import InputError
from qtool.formats import limits
from qtool.formats.gguf.cursor import Cursor, encoded
from qtool.formats.gguf.header import MAGIC
from qtool.formats.gguf.keys import KINDS, Key, whole_number
from qtool.formats.gguf.reading import SUFFIX, GgufInput
from qtool.formats.statistics import Means, StatisticsFile
from qtool.storage.disk import Region
from qtool.storage.input_file import InputFile
from qtool.types.table import FLOAT32

SUMS, COUNTS = ".in_sum2", ".counts"


class GgufMatrix(StatisticsFile):
    def __init__(self, file: InputFile) -> None:
        super().__init__(file, SUFFIX)
        self._contents = contents = GgufInput(file)
        arrays = {name: entry.values for name, entry in contents.entries.items()}
        self.tokens: dict[str, tuple[int, ...]] = {}
        self.importance = {
            name.removesuffix(SUMS): self._means(name.removesuffix(SUMS), arrays)
            for name in arrays
            if name.endswith(SUMS)
        }
        if not self.importance:
            raise InputError(
                f"{self.label} is no importance matrix, as it has no tensor NAME{SUMS}: "
                "qtool observe or llama-imatrix makes one"
            )
        datasets = contents.keys.get("imatrix.datasets")
        self.dataset = str(datasets.value[0]) if datasets and datasets.length else ""
        self.chunks = whole_number(contents.keys, "imatrix.chunk_count")

    def close(self) -> None:
        self._contents.close()

    def _means(self, name: str, arrays: dict[str, Reader]) -> Reader:
        sums, counts = arrays[name + SUMS], arrays.get(name + COUNTS)
        if counts and sums.dtype is counts.dtype is FLOAT32 and sums.size >= counts.size > 0:
            numbers = counts.values().reshape(-1)
            if sums.size % counts.size == 0 and np.isfinite(numbers).all():
                self.tokens[name] = tuple(max(0, int(number)) for number in numbers)
                return Means(sums, numbers)
        raise InputError(
            f"{self.label} is damaged: {name!r:.80} needs float32 sums, and a finite count for "
            "each of their rows"
        )


class OldMatrix(StatisticsFile):
    def __init__(self, file: InputFile) -> None:
        super().__init__(file, ".dat")
        cursor, self.importance = Cursor(file, limit=limits.VALUES), {}
        count = cursor.number("I") if file.size >= 8 else 0
        # The first name's length must be plausible too: that tells most other files apart.
        if not (
            0 < count <= limits.TENSORS and 0 < int.from_bytes(file.peek(4, 4), "little") < 256
        ):
            raise InputError(
                f"{self.label} is no importance matrix: qtool observe or llama-imatrix makes one "
                "from a model and a text"
            )
        for _ in range(count):
            name, calls, size = cursor.name("I"), cursor.number("i"), cursor.number("I")
            if not size or name in self.importance:
                raise InputError(f"{self.label} is damaged: {name!r:.80} is empty or occurs twice")
            sums = Region(FLOAT32, (size,), file, cursor.position)
            self.importance[name] = Means(sums, np.array([max(calls, 1)], np.float32))
            cursor.skip(sums.nbytes)
        if cursor.position < file.size:
            self.chunks = cursor.number("i")
        if cursor.position < file.size:
            self.dataset = cursor.name("I")


def entries_of(name: str, experts: int, width: int) -> list[Entry[Header]]:
    """Return the tensors that the GGUF format has for one weight."""
    shapes = {SUMS: (experts, width), COUNTS: (experts, 1)}
    return [Entry(name + suffix, Header(FLOAT32, shape)) for suffix, shape in shapes.items()]


def keys_of(dataset: str, chunks: int, chunk_size: int) -> dict[str, str | Key]:
    """Return the keys that llama-quantize requires."""
    name, kinds = "imatrix.datasets", (KINDS.index("array"), KINDS.index("string"))
    stored = encoded(name) + struct.pack("<IIQ", *kinds, 1) + encoded(dataset)
    return {
        "general.type": "imatrix",
        name: Key("string", [dataset], 1, stored),
        "imatrix.chunk_count": f"uint32:{chunks}",
        "imatrix.chunk_size": f"uint32:{chunk_size}",
    }


def read(file: InputFile) -> StatisticsFile:
    return GgufMatrix(file) if file.peek(0, 4) == MAGIC else OldMatrix(file)
