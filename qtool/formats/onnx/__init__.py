"""ONNX models, read only. Their constants are tensors, and `qtool trace` runs their layers.

`file.py` finds the tensors' bytes, `operations.py` finds out which tensors are codes, `model.py`
makes a graph with shapes from those, and `container.py` is the input that commands see.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

from qtool.errors import InputError
from qtool.formats.base import Input, Output, ReadOptions, Writers
from qtool.formats.extras import require_extra
from qtool.storage.input_file import InputFile


def read(file: InputFile, options: ReadOptions) -> Input:
    require_extra(f"{file.label} is an ONNX model, and reading it", "onnx", "onnx")
    from qtool.formats.onnx.container import OnnxInput

    return OnnxInput(file)


def check(output: Output) -> None:
    raise InputError(
        f"{output.target}: qtool reads ONNX models, and does not write them: name a .npz, "
        ".safetensors or .h5 file with -o"
    )


def write(output: Output) -> AbstractContextManager[Writers]:
    raise AssertionError("`check` refuses every output")
