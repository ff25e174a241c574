"""The files that one run reads, kept open until it ends."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qtool.arrays import Entry, Header, Reader
from qtool.errors import InputError
from qtool.formats import limits, table
from qtool.formats.base import FileInput, Input, ReadOptions, listed
from qtool.models.inputs import open_input
from qtool.plan.likely import option_types
from qtool.plan.options import flags_of
from qtool.plan.parsing import Numbers, flag_of, integer, parse_numbers
from qtool.storage.input_file import InputFile
from qtool.storage.sink import is_stream, spool_folder
from qtool.types import table as dtypes
from qtool.types.dtype import DType, Shape

if TYPE_CHECKING:
    from qtool.formats.statistics import StatisticsFile

FilePath = str | os.PathLike[str]


def read_options(
    output: str | None = None,
    *,
    input_dtype: object = None,
    shape: Sequence[int] | None = None,
    follow_external: bool = False,
    word_bits: int | None = None,
) -> ReadOptions:
    row = None if input_dtype is None else dtypes.parse(input_dtype, option="--input-dtype")
    if shape is not None:
        shape = tuple(integer(n, "--shape") for n in np.array(shape, object, ndmin=1))
    if word_bits is not None and not 0 < integer(word_bits, "--word-bits") <= limits.WORD_BITS:
        raise InputError(f"--word-bits must be from 1 to {limits.WORD_BITS}, not {word_bits}")
    folder = spool_folder(output) if output else None
    return ReadOptions(row, shape, follow_external, folder, word_bits=word_bits)


READING = read_options.__kwdefaults__ or {}  # its keywords, with their defaults


class Files:
    def __init__(self, options: ReadOptions, inputs: list[Input] | None = None) -> None:
        self.options = options  # its type and shape describe the main input only
        self.inputs = [] if inputs is None else inputs

    def open(self, spec: str, options: ReadOptions | None = None) -> Input:
        self._claim(spec)
        self.inputs.append(open_input(spec, options or self.options))
        return self.inputs[-1]

    def open_as(self, spec: str, dtype: DType | None, shape: Shape | None) -> Input:
        """Open a file with this type and shape, unless it states others of its own."""
        typed = self.options._replace(dtype=dtype, shape=shape)
        plain = typed._replace(dtype=None, shape=None)
        if is_stream(spec):  # it can be opened only once
            return self.open(spec, typed if dtype is self.options.dtype else plain)
        try:
            return self.open(spec, typed)
        except InputError as error:
            try:
                return self.open(spec, plain)
            except InputError:
                raise error from None

    def open_like(self, spec: str, like: Header, stacked: bool = False) -> Input:
        """Open a file that should hold `like`. Text and raw values take its type and shape.

        If `stacked`, it may hold several of them.
        """
        hinted = self.options._replace(likely_types=(like.dtype,), likely_shape=like.shape)
        files = Files(hinted, self.inputs)
        if table.is_text(spec):
            return files.open(spec, hinted._replace(dtype=None, shape=None))
        return files.open_as(spec, like.dtype, None if stacked else like.shape)

    def tensor(self, spec: str, likely: tuple[DType, ...] = ()) -> Entry[Reader]:
        """Return a file's one tensor, to be read in any order."""
        caveat = ". Only the first input takes that, so make this a .npy with qtool cast"
        options = self.options._replace(dtype=None, shape=None, likely_types=likely)
        source = self.open(spec, options._replace(dtype_caveat=caveat))
        source.spool()
        if len(source.entries) != 1:
            raise InputError(f"{spec} holds {listed(source.entries)}: pick one with FILE:NAME")
        return next(iter(source.entries.values()))

    def statistics(self, path: FilePath) -> StatisticsFile:
        from qtool.formats.statistics_file import open_statistics

        if not os.fspath(path):
            raise InputError("--activations is empty: name a file")
        self._claim(os.fspath(path))
        with ExitStack() as on_error:
            file = InputFile(os.fspath(path), self.options.spool_folder)
            on_error.callback(file.close)
            opened = open_statistics(file)
            on_error.pop_all()
        self.inputs.append(opened)
        return opened

    def read(self, path: FilePath) -> bytes:
        """Return a small file, such as a recipe, which from now on counts as an input."""
        self._claim(os.fspath(path))
        file = InputFile(os.fspath(path), self.options.spool_folder)
        self.inputs.append(FileInput(file, ".txt", container=False))
        file.spool()
        limits.at_most(file.size, limits.JSON_BYTES, "bytes", file.label)
        return file.read(0, file.size)

    def numbers(self, text: str | None, option: str, folder: Path = Path()) -> Numbers | None:
        """Return the value of an option that takes a number, a list, or a tensor file."""
        if text is None:
            return None
        numbers = parse_numbers(text)
        if numbers is not None:
            return numbers
        try:
            spec = text if folder == Path() else str(folder / text)
            return self.tensor(spec, option_types(option)).values
        except FileNotFoundError:
            raise InputError(f"{option} {text!r} is no number, list of numbers or file") from None

    def options_of(self, kind: Any, given: Mapping[str, Any]) -> Any:
        """Make an operation's options from keywords, in which numbers may name a file."""
        values = dict(given)
        if values.get("b") is not None:
            values["b"] = self.tensor(os.fspath(values["b"]), option_types("B"))
        for name, flag in flags_of(kind).items():
            if flag.kind == "numbers" and isinstance(values.get(name), str | os.PathLike):
                values[name] = self.numbers(os.fspath(values[name]), flag_of(name))
        return kind(**values)

    def paths(self) -> list[str]:
        return [path for source in self.inputs for path in source.paths()]

    def close(self) -> None:
        for source in self.inputs:
            source.close()

    def _claim(self, spec: str) -> None:
        if spec == "-" and any(source.path is None for source in self.inputs):
            raise InputError("standard input can serve for only one input")
