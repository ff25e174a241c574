"""The file of `--activations`: statistics of the inputs of a model's layers."""

from __future__ import annotations

import numpy as np

from qtool.arrays import Reader
from qtool.errors import InputError
from qtool.formats.base import FileInput
from qtool.formats.foreign import refuse_lfs_pointer
from qtool.storage.input_file import InputFile

STEP = 1 << 18


class Activations(FileInput):
    """Each kind of such a file is a subclass, which `open_activations` chooses."""

    # By the name of a layer's weight, the mean square of each input. It is flat, and has a value
    # for each column of each of the weight's matrices, which are experts if there are several.
    importance: dict[str, Reader]
    dataset = ""  # the name of the text that the model was run on, if it is known
    chunks = 0  # in how many pieces

    def __init__(self, file: InputFile, suffix: str) -> None:
        super().__init__(file, suffix, container=True)
        self.entries = {}


def open_activations(file: InputFile) -> Activations:
    """Check all values now, so that a bad one cannot stop a long run near its end."""
    from qtool.formats.gguf import imatrix

    file.spool()
    refuse_lfs_pointer(file)
    opened = imatrix.read(file)
    for name, reader in opened.importance.items():
        for start in range(0, reader.size, STEP):
            values = reader.chunk(start, min(STEP, reader.size - start))
            if (bad := values[~(np.isfinite(values) & (values >= 0))]).size:
                raise InputError(
                    f"{file.label}: the importance of {name!r} includes {bad[0]}, and must be "
                    "finite and not negative: collect it again"
                )
    return opened
