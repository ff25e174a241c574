"""`.npz`: a zip archive of `.npy` arrays. Records and parameters are further members."""

from __future__ import annotations

import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from typing import IO

import numpy as np

from qtool.arrays import Header, Memory, Reader
from qtool.errors import InputError
from qtool.formats import foreign, limits, npy_header, record
from qtool.formats.base import FileInput, Input, Opaque, Output, ReadOptions, Writers
from qtool.storage.disk import PIECE, Region, Spool, blaming
from qtool.storage.input_file import InputFile
from qtool.storage.sink import spool_folder, whole_file
from qtool.storage.staging import Staged

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, struct.error)
_MOST_DEFLATION = 1032  # no deflate stream expands by more than this


class _NpzInput(FileInput):
    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        super().__init__(file, ".npz", container=True)
        with self._reading():
            self.archive = zipfile.ZipFile(file.stream)
        members = self.archive.infolist()
        if any(member.filename.endswith("/data.pkl") for member in members):
            raise foreign.PICKLE.error(self.label)
        limits.at_most(len(members), limits.TENSORS, "arrays", self.label)
        self.compressed = any(member.compress_type != zipfile.ZIP_STORED for member in members)
        self.members = {member.filename.removesuffix(".npy"): member for member in members}
        if len(self.members) < len(members):
            raise InputError(f"{self.label} is damaged: two of its arrays have the same name")
        self.others: dict[str, str] = {}
        self.refusals: dict[str, str] = {}
        self._arrays: dict[str, Reader] = {}
        self._records: dict[str, str] = {}
        self._never_kept = ["the archive's comment"] if self.archive.comment else []
        for name, member in self.members.items():
            with self.opened(member) as stream:
                self._add(name, member, stream, options)
        self.entries = record.assemble(self._arrays, self._records, self.label)

    def opaque(self, name: str) -> Opaque:
        member = self.members[name]
        if not member.filename.endswith(".npy"):
            return Opaque(self.others[name], self.pieces(member))
        with self.opened(member) as stream:
            header = npy_header.parse(stream.read, self.label)
        description = f"{header.descr} {list(header.shape)}"
        if header.fortran:
            description += " in Fortran order"
        return Opaque(description, self.pieces(member, header.length))

    def missing_from(self, suffix: str) -> list[str]:
        return super().missing_from(suffix) + self._never_kept

    def pieces(self, member: zipfile.ZipInfo, skip: int = 0) -> Iterator[bytes]:
        with self.opened(member) as stream:
            stream.read(skip)
            while piece := stream.read(PIECE):
                yield piece

    @contextmanager
    def opened(self, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
        where = f"{self.label}: {member.filename!r}"
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"{where} is compressed in a way that NumPy never uses: save it again")
        expansion = 1 if member.compress_type == zipfile.ZIP_STORED else _MOST_DEFLATION
        if member.header_offset < 0 or member.file_size > expansion * member.compress_size:
            raise InputError(f"{where} is damaged: it claims more data than the archive holds")
        self.input_file.require(member.header_offset + member.compress_size)
        with self._reading(), self.archive.open(member) as stream:
            yield stream

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with blaming(self.label):
                yield
        except _DAMAGE as error:
            self.input_file.check_unchanged()
            raise InputError(f"{self.label} is a truncated or damaged archive: {error}") from None

    def _add(
        self, name: str, member: zipfile.ZipInfo, stream: IO[bytes], options: ReadOptions
    ) -> None:
        where = f"{self.label}: {name!r}"
        if not member.filename.endswith(".npy"):
            self.others[name] = "a file of another kind"
            return
        header = npy_header.parse(stream.read, where)
        if header.length + header.nbytes > member.file_size:
            raise InputError(
                f"{where} is truncated: it has {member.file_size:,} bytes, and its header promises "
                f"{header.length + header.nbytes:,}"
            )

        def fill(out: Memory | Region) -> Iterator[int]:
            """Read the member in order, so that its checksum is verified."""
            with self.opened(member) as values:
                values.read(header.length)
                for start in range(0, out.size, step := PIECE // header.itemsize):
                    count = min(step, out.size - start)
                    raw = values.read(count * header.itemsize)
                    data = np.frombuffer(raw, out.dtype.storage, count)
                    out.write(start, data.byteswap() if header.swapped else data)
                    yield start + count

        make = partial(Staged, fill=fill, spool=self.input_file.scratch)

        if array := npy_header.reader(header, options.dtype, make, self.input_file.scratch):
            self._arrays[name] = array
            if extra := member.file_size - header.length - header.nbytes:
                self._never_kept.append(f"{extra:,} bytes after the array {name!r}")
        elif header.untyped or header.contents == npy_header.PICKLED:
            self.refusals[name] = npy_header.refusal(header, where, options)
        elif name.endswith(record.SUFFIX) and (text := npy_header.record_in(header, stream.read)):
            self._records[name.removesuffix(record.SUFFIX)] = text
        else:
            self.others[name] = header.contents


def read(file: InputFile, options: ReadOptions) -> Input:
    return _NpzInput(file, options)


def check(output: Output) -> None:
    source = output.carried
    names = [name for entry in output.entries for name in record.parts(entry)]
    names += [*_records(output), *(source.others if isinstance(source, _NpzInput) else ())]
    record.check_names(names, output.target)
    for name in names:
        if "\0" in name or len(name.encode()) > 65_000:
            raise InputError(f"{output.target} cannot hold the name {name!r:.80}: rename it")


@contextmanager
def write(output: Output) -> Iterator[Writers]:
    # A member is written in one go, with its checksum, so the arrays wait in a spool file.
    spool = Spool(spool_folder(output.target), output.target)
    with whole_file(output.target) as path, closing(spool):
        regions: dict[str, Region] = {}

        def spooled(name: str, part: Header) -> Region:
            regions[name] = Region(part.dtype, part.shape, *spool.reserve(part.nbytes))
            return regions[name]

        yield {entry.name: record.rebuilt(entry, spooled) for entry in output.entries}
        with blaming(output.target), zipfile.ZipFile(path, "x") as archive:
            _pack(archive, regions, output)


def _records(output: Output) -> dict[str, str]:
    texts = ((e.name, record.describe(e, e.values.dtype.in_numpy)) for e in output.entries)
    return {name + record.SUFFIX: text for name, text in texts if text}


def _pack(archive: zipfile.ZipFile, regions: dict[str, Region], output: Output) -> None:
    source = output.source if isinstance(output.source, _NpzInput) else None

    def add(filename: str, pieces: Iterable[bytes]) -> None:
        member = zipfile.ZipInfo(filename)  # dated 1980, so that equal runs give equal files
        member.create_system = 3  # Unix, on every system
        if source and source.compressed:
            member.compress_type = zipfile.ZIP_DEFLATED
        with archive.open(member, "w", force_zip64=True) as stream:
            stream.writelines(pieces)

    for name, region in regions.items():
        add(f"{name}.npy", chain([npy_header.encode(region)], region.pieces()))
    for name, text in _records(output).items():
        add(f"{name}.npy", [npy_header.encode_text(text)])
    if source:
        for name in source.others:
            add(source.members[name].filename, source.pieces(source.members[name]))
        source.finish()  # again, as it has been read since
