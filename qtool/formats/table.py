"""The table of file formats, and which of them a name or a file's first bytes call for."""

from __future__ import annotations

import os
import re
from importlib import import_module
from typing import NamedTuple, cast

from qtool.errors import InputError
from qtool.formats.base import Format, ReadOptions
from qtool.storage.input_file import InputFile


class Row(NamedTuple):
    name: str  # of its module, which is imported when it is used
    suffixes: tuple[str, ...]
    signature: bytes | None  # a pattern for its first bytes
    container: bool
    keeps_parameters: bool = True

    @property
    def module(self) -> Format:
        return cast(Format, import_module(f"qtool.formats.{self.name}"))


NPY = Row("npy", (".npy",), rb"\x93NUMPY", False)
NPZ = Row("npz", (".npz",), rb"PK\x03\x04|PK\x05\x06", True)
HDF5 = Row("hdf5", (".h5", ".hdf5"), rb"\x89HDF\r\n\x1a\n", True)
SAFETENSORS = Row("safetensors", (".safetensors",), rb'(?s).{4}\0{4}\{\s*["}]', True)
RAW = Row("raw", (".bin", ".raw"), None, False, keeps_parameters=False)
FORMATS = [row for row in list(globals().values()) if isinstance(row, Row)]
BY_SUFFIX = {suffix: row for row in FORMATS for suffix in row.suffixes}

PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl", ".pickle")
# Weights in formats that qtool neither reads nor writes.
FOREIGN_SUFFIXES = {*PICKLE_SUFFIXES, ".onnx", ".gguf", ".ggml", ".tflite", ".pb", ".keras"}
FOREIGN_SUFFIXES |= {".msgpack", ".ot", ".mlmodel", ".onnx_data", ".pte", ".nemo"}


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def pickle_refusal(label: str) -> InputError:
    return InputError(
        f"{label} is a pickle, as PyTorch saves them, and loading one can run any code. If you "
        "trust it, convert it: safetensors.torch.save_file(torch.load(FILE, weights_only=True), "
        "'model.safetensors')"
    )


def refuse_lfs_pointer(source: InputFile) -> None:
    if source.peek(0, 23) == b"version https://git-lfs":
        raise InputError(
            f"{source.label} is a Git LFS pointer, not the file itself: run `git lfs pull`"
        )


def identify(source: InputFile, options: ReadOptions) -> Row:
    """The format of an input: by its first bytes, since names can be wrong or missing."""
    refuse_lfs_pointer(source)
    head, suffix = source.peek(0, 64), suffix_of(source.label)
    named = BY_SUFFIX.get(suffix)
    # Raw values may start with any bytes, and only .npy's are too long to be chance.
    if named is RAW and options.dtype and options.shape and not head.startswith(b"\x93NUMPY"):
        return RAW
    for row in FORMATS:
        if row.signature and re.match(row.signature, head):
            return row
    if options.dtype and named in (None, RAW) and suffix not in FOREIGN_SUFFIXES:
        return RAW
    if not head:
        raise InputError(f"{source.label} is empty")
    if named is not SAFETENSORS and re.match(rb"\x80[\x02-\x05]", head):
        raise pickle_refusal(source.label)
    if _has_user_block(source):
        return HDF5
    if suffix in PICKLE_SUFFIXES:
        raise pickle_refusal(source.label)
    if named is None:
        known = ", ".join(row.suffixes[0] for row in FORMATS if row.signature)
        raise InputError(
            f"{source.label} starts with {head[:12]!r}, and is none of {known}. For raw values, "
            "give --input-dtype and --shape"
        )
    return named  # whose own checks say what is wrong


def _has_user_block(source: InputFile) -> bool:
    """HDF5 may start at 512, 1024, 2048... bytes. Of a pipe, only the first MiB is searched."""
    powers = range(9, 21 if source.piped else source.size.bit_length())
    return any(source.peek(1 << power, 8) == b"\x89HDF\r\n\x1a\n" for power in powers)
