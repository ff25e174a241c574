"""Kinds of file that qtool does not read, so that an error can say what a file is."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from qtool.errors import InputError
from qtool.storage.input_file import InputFile


class Kind(NamedTuple):
    name: str
    suffixes: str  # separated by spaces
    signature: bytes | None = None  # a pattern for its first bytes
    way_out: str = "Save its values as .npy or .safetensors"

    def starts(self, head: bytes) -> bool:
        return bool(self.signature and re.match(self.signature, head, re.DOTALL))

    def error(self, label: str, more: str = "") -> InputError:
        return InputError(f"{label} is {self.name}. {self.way_out}{more}")


_UNPACK = "Unpack it first"
# UTF-8 without control characters, whose last character may be cut; or UTF-16.
_TEXT = rb"(?:[\t\n\r -~]|[\xc2-\xf4][\x80-\xbf]{1,3})++.?\Z|\xff\xfe.\0.\0"

LFS_POINTER = Kind(
    "a Git LFS pointer, not the file itself", "", rb"version https://git-lfs", "Run `git lfs pull`"
)
PICKLE = Kind(
    "a pickle, as PyTorch saves them, and loading one can run any code",
    ".pt .pth .ckpt .pkl .pickle",
    rb"\x80[\x02-\x05]",
    "If you trust it, convert it: safetensors.torch.save_file(torch.load(FILE, "
    "weights_only=True), 'model.safetensors')",
)
TEXT = Kind("text", ".json", _TEXT, "If it holds numbers, name it .txt, .hex or .h")
ONNX_MODEL = Kind(
    "an ONNX model", ".onnx", rb"\x08[\x03-\x14][\x12\x1a\x22\x28\x32\x3a\x42]", "Name it .onnx"
)
MODELS = [
    PICKLE,
    Kind("a GGML model", ".ggml", rb"lmgg|fmgg|tjgg"),
    Kind("an ExecuTorch program", ".pte", rb".{4}ET\d\d"),
    Kind("a Core ML model", ".mlmodel"),
    ONNX_MODEL,
    Kind("an ONNX model's external data", ".onnx_data", way_out="Name the model's .onnx file"),
    Kind("a protocol buffer, as TensorFlow and ONNX save them", ".pb"),
    Kind("a framework's own checkpoint", ".keras .msgpack .ot .nemo"),
]
KINDS = [
    *MODELS,
    Kind("compressed with gzip", ".gz .tgz", rb"\x1f\x8b\x08", _UNPACK),
    Kind("compressed with bzip2", ".bz2", rb"BZh\d1AY", _UNPACK),
    Kind("compressed with xz", ".xz", rb"\xfd7zXZ", _UNPACK),
    Kind("compressed with Zstandard", ".zst", rb"\x28\xb5\x2f\xfd", _UNPACK),
    Kind("a tar archive", ".tar", rb".{257}ustar", _UNPACK),
    Kind("a PNG image", ".png", rb"\x89PNG"),
    Kind("a JPEG image", ".jpg .jpeg", rb"\xff\xd8\xff[\xdb\xe0-\xef]"),
    Kind("a TIFF image", ".tif .tiff", rb"II\*\0|MM\0\*"),
    Kind("an image", ".gif .webp .bmp", rb"GIF8[79]a|RIFF.{4}WEBP|BM.{4}\0{4}"),
    Kind("a WAV recording", ".wav", rb"RIFF.{4}WAVE"),
    Kind("a Parquet table", ".parquet", rb"PAR1"),
    Kind("a MATLAB 5 file", ".mat", rb"MATLAB 5", "Save it with -v7.3, which is HDF5"),
    Kind("a NetCDF 3 file", ".nc", rb"CDF[\x01\x02\x05]", "Convert it with nccopy -k nc4"),
    Kind("JSON text", ".json", rb'\s*(\{\s*"|\[)(?:' + _TEXT + rb")"),
    Kind("a web page or XML text", ".html .xml", rb"(?i)\s*<(!doctype|html|\?xml)"),
    TEXT,
]
MODEL_SUFFIXES = {suffix for kind in MODELS for suffix in kind.suffixes.split()}


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def kind_of(file: InputFile, told_raw: bool) -> Kind | None:
    """Return what a file is, by its first bytes or else by its suffix.

    Raw values may start with any bytes and have any name. So if the user has said that they are
    raw, only a model's suffix counts, or a suffix and first bytes that agree.
    """
    suffix = suffix_of(file.label)
    by_name = [kind for kind in KINDS if suffix in kind.suffixes.split()]
    if told_raw and suffix not in MODEL_SUFFIXES:
        return next((kind for kind in by_name if kind.starts(file.peek(0, 512))), None)
    head = file.peek(0, 512)
    return next((kind for kind in KINDS if kind.starts(head)), by_name[0] if by_name else None)


def is_binary(file: InputFile) -> bool:
    """Say whether a tenth of its start is control characters. A serial line's noise has a few."""
    head = file.peek(0, 512)
    controls = re.findall(rb"[\0-\x08\x0e-\x19]", head)
    return 10 * len(controls) > len(head) and not head.startswith((b"\xff\xfe", b"\xfe\xff"))


def refuse_lfs_pointer(file: InputFile) -> None:
    if LFS_POINTER.starts(file.peek(0, 23)):
        raise LFS_POINTER.error(file.label)
