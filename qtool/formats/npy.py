"""`.npy`: the array as `np.save` writes it; then, as further arrays, its record and parameters."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from qtool.arrays import Entry, Header, Memory, Reader
from qtool.errors import InputError
from qtool.formats import npy_header, record
from qtool.formats.base import LONE_NAME, FileInput, Input, Opaque, Output, ReadOptions, Writers
from qtool.storage.disk import PAGE, Region
from qtool.storage.input_file import InputFile
from qtool.storage.sink import Pipe
from qtool.types.dtype import DType, Shape


class _Arrays:
    """The arrays of a file, one after another."""

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self.input_file, self.options = file, options
        self.position = 0

    def take(self, count: int) -> bytes:
        data = self.input_file.peek(self.position, count)
        self.position += len(data)
        return data

    def header(self) -> npy_header.NpyHeader:
        return npy_header.parse(self.take, self.input_file.label)

    def array(self, header: npy_header.NpyHeader, given: DType | None = None) -> Reader:
        def region(dtype: DType, shape: Shape) -> Reader:
            return Region(dtype, shape, self.input_file, self.position, header.swapped)

        array = npy_header.reader(header, given, region, self.input_file.scratch)
        if array is None:
            raise InputError(npy_header.refusal(header, self.input_file.label, self.options))
        self.position += header.nbytes
        self.input_file.require(self.position)
        return array

    def record(self) -> str | None:
        """Read the next array's text if it is a record, and otherwise leave the position."""
        start = self.position
        following = self.input_file.peek(self.position, len(npy_header.MAGIC))
        if not following or not npy_header.MAGIC.startswith(following):
            return None
        header = self.header()
        if header.may_be_record:
            self.input_file.require(self.position + header.nbytes)
        if (text := npy_header.record_in(header, self.take)) is None:
            self.position = start
        return text


class _NpyInput(FileInput):
    """A `.npy` file. Whatever follows its tensor and parameters is listed in `others`."""

    def __init__(self, file: InputFile, entry: Entry[Reader], end: int) -> None:
        super().__init__(file, ".npy", container=False)
        self.entries, self._end = {LONE_NAME: entry}, end
        if not file.piped:
            self.finish()

    def spool(self) -> None:
        super().spool()
        self.finish()

    def finish(self) -> None:
        super().finish()
        if (extra := self.input_file.drain() - self._end) > 0:
            self.others = {"trailing data": f"{extra:,} bytes after the first array"}

    def opaque(self, name: str) -> Opaque:
        return Opaque(self.others[name], self.input_file.pieces(self._end, self.input_file.size))

    def missing_from(self, suffix: str) -> list[str]:
        return list(self.others.values())


def read(file: InputFile, options: ReadOptions) -> Input:
    arrays = _Arrays(file, options)
    header = arrays.header()
    values = arrays.array(header, options.dtype)
    # Floats have no record to wait for, so they can stream.
    if not (values.dtype.is_wide_float and isinstance(values, Region)):
        file.spool()
    values.sequential = file.piped
    if not file.piped and (text := arrays.record()):
        entry = record.restore(
            LONE_NAME, text, values, lambda _: arrays.array(arrays.header()), file.label
        )
        _check_options(entry.values, options, file.label)
    else:
        entry = Entry(LONE_NAME, _as_told(values, options, file.label))
    return _NpyInput(file, entry, arrays.position)


def check(output: Output) -> None:
    """Accept the output, since any one tensor fits."""


def _contents(output: Output) -> tuple[Entry[Header], bytes]:
    """Return the tensor as it is stored, and the record that follows its values."""
    (entry,) = output.entries
    if output.bare:
        entry = Entry(entry.name, entry.values)
    text = record.describe(entry, native=output.bare or entry.values.dtype.in_numpy)
    return entry, npy_header.encode_text(text) if text else b""


def size(output: Output) -> int:
    entry, trailer = _contents(output)
    parts = (entry.values, *entry.parameters.values())
    return len(trailer) + sum(len(npy_header.encode(part)) + part.nbytes for part in parts)


@contextmanager
def write(output: Output) -> Iterator[Writers]:
    entry, trailer = _contents(output)
    first = npy_header.encode(entry.values)
    end = len(first) + entry.values.nbytes
    headers, starts, size = {end: trailer}, {}, end + len(trailer)
    for role, part in entry.parameters.items():
        headers[size] = npy_header.encode(part)
        starts[role] = size + len(headers[size])
        size = starts[role] + part.nbytes
    with output.open(size, in_order=end) as file:
        file.write(0, first)
        values = Region(entry.values.dtype, entry.values.shape, file, len(first))
        values.sequential = isinstance(file, Pipe)
        # Small parameters are written last. Their offset rests on the header of the input, so a
        # pipe that claims a huge size is then reported as truncated, not as a file too large.
        parameters = {
            role: Memory(part.dtype, part.shape)
            if part.nbytes <= PAGE
            else Region(part.dtype, part.shape, file, starts[role])
            for role, part in entry.parameters.items()
        }
        yield {entry.name: Entry(entry.name, values, entry.granularity, parameters)}
        for role, part in parameters.items():
            if isinstance(part, Memory):
                file.write(starts[role], part.data.tobytes())
        for offset, header in headers.items():
            file.write(offset, header)


def _as_told(values: Reader, options: ReadOptions, label: str) -> Reader:
    """Apply --input-dtype and --shape to unsigned bits, such as --bare writes."""
    dtype = options.dtype
    if dtype and dtype is not values.dtype and record.bits_of(dtype) is values.dtype:
        rows = values.shape[:-1] if dtype.self_scaled else ()  # other packed types are flat
        length = dtype.count(values.size // max(math.prod(rows), 1))
        unpacked = (*rows, length) if dtype.packed else values.shape
        shape = unpacked if options.shape is None else options.shape
        if Header(dtype, shape).nbytes == values.nbytes:
            return record.Retyped(dtype, shape, values)
    _check_options(values, options, label)
    return values


def _check_options(values: Header, options: ReadOptions, label: str) -> None:
    if options.dtype not in (None, values.dtype) or options.shape not in (None, values.shape):
        raise InputError(
            f"{label} says that it holds {values.dtype} {values.shape}, which --input-dtype or "
            "--shape contradicts: they are for files that do not say"
        )
