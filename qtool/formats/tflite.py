"""TFLite models, read only. Their constants are tensors, and `qtool trace` runs their layers."""

from __future__ import annotations

from contextlib import AbstractContextManager

from qtool.errors import InputError
from qtool.formats.base import Input, Output, ReadOptions, Writers
from qtool.formats.graph_file import GraphInput
from qtool.formats.tflite_model import parse
from qtool.storage.input_file import InputFile


def read(file: InputFile, options: ReadOptions) -> Input:
    """Open a model's constants. The whole file is held in memory for the schema library."""
    return GraphInput(file, ".tflite", parse(bytes(file.read(0, file.size)), file.label))


def check(output: Output) -> None:
    raise InputError(
        f"{output.target}: qtool reads TFLite models, and does not write them: name a .npz, "
        ".safetensors or .h5 file with -o"
    )


def write(output: Output) -> AbstractContextManager[Writers]:
    raise AssertionError("`check` refuses every output")
