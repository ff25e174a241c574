"""The table of file formats, and which of them a name or a file's first bytes call for."""

from __future__ import annotations

import re
from importlib import import_module
from typing import NamedTuple, cast

from qtool.errors import InputError
from qtool.formats.base import Format, ReadOptions
from qtool.formats.foreign import (
    ONNX_MODEL,
    PICKLE,
    TEXT,
    is_binary,
    kind_of,
    refuse_lfs_pointer,
    suffix_of,
)
from qtool.storage.input_file import InputFile


class Row(NamedTuple):
    name: str  # of its module, which is imported when it is used
    suffixes: tuple[str, ...]
    signature: bytes | None  # a pattern for its first bytes
    container: bool
    keeps_parameters: bool = True
    writable: bool = True

    @property
    def module(self) -> Format:
        return cast(Format, import_module(f"qtool.formats.{self.name}"))


NPY = Row("npy", (".npy",), rb"\x93NUMPY", False)
NPZ = Row("npz", (".npz",), rb"PK\x03\x04|PK\x05\x06", True)
HDF5 = Row("hdf5", (".h5", ".hdf5"), rb"\x89HDF\r\n\x1a\n", True)
SAFETENSORS = Row("safetensors", (".safetensors",), rb'(?s).{4}\0{4}\{\s*["}]', True)
GGUF = Row("gguf", (".gguf",), rb"GGUF", True)
TFLITE = Row("tflite", (".tflite",), rb"(?s).{4}TFL3", True, writable=False)
ONNX = Row("onnx", (".onnx",), None, True, writable=False)
RAW = Row("raw", (".bin", ".raw"), None, False, keeps_parameters=False)
DECIMAL = Row("text.table", (".csv", ".tsv", ".txt"), None, False, keeps_parameters=False)
HEX = Row("text.memory", (".hex", ".mem"), rb'// \{"qtool"', False, keeps_parameters=False)
C_HEADER = Row("text.c_header", (".h", ".c"), rb"#ifndef QTOOL_", True)
FPGA = Row("text.fpga", (".coe", ".mif"), None, False, keeps_parameters=False)
TEXT_FORMATS = (DECIMAL, HEX, C_HEADER, FPGA)
FORMATS = [row for row in list(globals().values()) if isinstance(row, Row)]
BY_SUFFIX = {suffix: row for row in FORMATS for suffix in row.suffixes}
FOLDER = Row("folder_output", ("",), None, True)  # as an input, it has no first bytes to go by
NAME = "{name}"  # in a target's file name, it asks for a file for each tensor
FILE_PER_TENSOR = Row("file_per_tensor", (NAME,), None, True)
# A program that reads one of these takes no .npy file's bytes.
OTHER_TEXT = {".cc", ".cpp", ".hpp", ".inc", ".v", ".vh", ".sv", ".vhd", ".json", ".srec", ".ihex"}


def is_text(name: str) -> bool:
    """Say whether its suffix promises text. A log is read as a table, and never written."""
    return BY_SUFFIX.get(suffix_of(name)) in TEXT_FORMATS or suffix_of(name) == ".log"


def identify(file: InputFile, options: ReadOptions) -> Row:
    """Return the format of an input: by its first bytes, since names can be wrong or missing."""
    refuse_lfs_pointer(file)
    head, suffix = file.peek(0, 64), suffix_of(file.label)
    named = BY_SUFFIX.get(suffix)
    # Raw values may start with any bytes, and only .npy's are too long to be chance.
    if named is RAW and options.dtype and options.shape and not head.startswith(b"\x93NUMPY"):
        return RAW
    for row in FORMATS:
        if row.signature and re.match(row.signature, head):
            return row
    if is_text(file.label) and not is_binary(file):
        if not head and 0 not in (options.shape or options.likely_shape or ()):
            raise InputError(f"{file.label} is empty")
        return named or DECIMAL
    told_raw = bool(options.dtype) and named in (None, RAW, *TEXT_FORMATS)
    kind = kind_of(file, told_raw)
    if kind is ONNX_MODEL and named is not RAW and head:  # its first bytes could be chance
        return ONNX
    if kind is TEXT and named is None:  # a pipe, or a file of any name
        return DECIMAL
    if told_raw and not kind:
        return RAW
    if not head:
        raise InputError(f"{file.label} is empty")
    if _has_user_block(file):
        return HDF5
    raw = f"give --input-dtype and --shape{options.dtype_caveat}"
    # A safetensors file starts with a length, which may look like a pickle's first bytes.
    if kind and not (kind is PICKLE and named is SAFETENSORS):
        if named is RAW and kind is not PICKLE:
            raise kind.error(file.label, f". If it only looks so, and is raw values, {raw}")
        raise kind.error(file.label)
    if named is None:
        binary = [row for row in FORMATS if row.signature and row not in TEXT_FORMATS]
        known = ", ".join(row.suffixes[0] for row in binary)
        raise InputError(
            f"{file.label} starts with {head[:12]!r}, and is none of {known}. For raw values, {raw}"
        )
    return named  # whose own checks say what is wrong


def _has_user_block(file: InputFile) -> bool:
    """HDF5 may start at 512, 1024, 2048... bytes. Of a pipe, only the first MiB is searched."""
    powers = range(9, 21 if file.piped else file.size.bit_length())
    return any(file.peek(1 << power, 8) == b"\x89HDF\r\n\x1a\n" for power in powers)
