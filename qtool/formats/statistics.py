"""The file of `--activations`: statistics of the inputs of a model's layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qtool.arrays import Reader
from qtool.errors import InputError
from qtool.formats.base import FileInput
from qtool.storage.input_file import InputFile
from qtool.types.dtype import NDArray
from qtool.types.table import FLOAT32

STEP = 1 << 18


class Weight(NamedTuple):
    """A tensor of the checkpoint that was observed."""

    name: str
    input: str  # the name of the statistics of what it is multiplied with
    expert: int | None = None  # which of the input's experts it is, if it is only one of them
    transposed: bool = False  # whether it is stored as K x N
    sample: tuple[float, ...] = ()  # of the first output's weights, to know the tensor again


class StatisticsFile(FileInput):
    """Each kind of such a file is a subclass, which `open_statistics` chooses."""

    # By the name of an input, the mean square of each of its columns. It is flat, and has a value
    # for each column of each expert. llama-imatrix names an input after its weight in the GGUF.
    importance: dict[str, Reader]
    products: Mapping[str, Reader] = {}  # [experts, K(K+1)/2], mean products of the columns
    tokens: Mapping[str, tuple[int, ...]] = {}  # how many each expert saw
    # What version 2 of qtool's own file adds. docs/reference/calibration.md gives the shapes.
    row_keys: Mapping[str, Reader] = {}
    gradients: Mapping[str, Reader] = {}
    largest: Mapping[str, Reader] = {}
    cache: Mapping[str, Reader] = {}
    weights: Mapping[str, Weight] = {}  # only `qtool observe` lists them
    dataset = ""  # the name of the text that the model was run on, if it is known
    chunks = 0  # in how many pieces

    def __init__(self, file: InputFile, suffix: str) -> None:
        super().__init__(file, suffix, container=True)
        self.entries = {}

    def check_importance(self) -> None:
        """Check all mean squares now, so that a bad one cannot stop a long run near its end."""
        for name, reader in self.importance.items():
            for start in range(0, reader.size, STEP):
                values = reader.chunk(start, min(STEP, reader.size - start))
                if (bad := values[~(np.isfinite(values) & (values >= 0))]).size:
                    raise InputError(
                        f"{self.label}: the importance of {name!r} includes {bad[0]}, and must be "
                        "finite and not negative: collect it again"
                    )


class Means(Reader):
    """Each expert's sums over its count. An expert that was never used has 1 in every column."""

    def __init__(self, sums: Reader, counts: NDArray) -> None:
        super().__init__(FLOAT32, (sums.size,))
        self._sums, self._counts = sums, counts

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        counts = self._counts[np.arange(start, start + count) // (self.size // self._counts.size)]
        sums = self._sums.read(start, count, buffer)
        with np.errstate(all="ignore"):
            buffer[:] = np.where(counts > 0, sums / counts, 1)
        return buffer
