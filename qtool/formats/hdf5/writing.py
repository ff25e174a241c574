"""Writing HDF5: h5py builds the tree, and threads write contiguous data straight into the file."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5f, h5g, h5o, h5p, h5r, h5s, h5t, h5z

from qtool.arrays import Entry, Header, Memory, Writer
from qtool.errors import InputError
from qtool.formats import limits, record
from qtool.formats.base import Output, Writers
from qtool.formats.hdf5 import conventions, objects, others, tiles
from qtool.formats.hdf5.objects import Handle, encoded, normal
from qtool.formats.hdf5.reading import Hdf5Input
from qtool.storage import staging
from qtool.storage.disk import PIECE, File, Region, Spool
from qtool.storage.sink import new_file, spool_folder, whole_file
from qtool.types.dtype import NDArray, Shape
from qtool.types.table import BFLOAT16

# Filters that lose nothing and suit any type: deflate, shuffle, Fletcher-32, bzip2, LZF, Blosc,
# LZ4 and Zstandard. Deflate takes the place of any other.
_KEPT_FILTERS = (1, 2, 3, 307, 32000, 32001, 32004, 32015)
_CHUNK_VALUES = 1 << 18  # where the input's chunks do not fit the output's shape
_TILE_BYTES = 2 << 20  # a signal waits for a tile, and the slowest filters take 2 MiB a second


def check(output: Output) -> None:
    source, target = _tree(output), output.target
    names = [normal(name) for entry in output.entries for name in record.parts(entry)]
    groups = {""}
    for name in names:
        limits.at_most(name.count("/"), limits.NESTING, "levels of groups", f"{target}: {name!r}")
        if "\0" in name or not name:
            raise InputError(f"{target} cannot hold the name {name!r}: rename it")
        while (name := name.rpartition("/")[0]) not in groups:
            groups.add(name)
    if source:
        groups |= {name for name, node in source.nodes.items() if node.kind != "array"}
    record.check_names([*groups, *names], target, any_bytes=source is not None)
    for entry in output.entries:
        if source and entry.name in source.attributes and _record(entry, source):
            theirs = source.users_attributes(entry.name)
            for name in theirs.intersection([record.KEY, *entry.parameters]):
                raise InputError(
                    f"{source.label}: {entry.name!r} already has an attribute {name!r}, a name "
                    "that its parameters need. Rename it, or leave that tensor out with --skip"
                )


@contextmanager
def write(output: Output) -> Iterator[Writers]:
    spool = Spool(spool_folder(output.target), output.target)
    with whole_file(output.target) as path, new_file(path, output.target) as file, closing(spool):
        builder = _Builder(output, path, file, spool)
        try:
            with builder.writing():
                writers = builder.begin()
            yield writers
            with builder.writing():
                builder.finish(writers)
        except BaseException:
            with suppress(OSError, RuntimeError, ValueError):
                builder.h5.close()
            raise


def _tree(output: Output) -> Hdf5Input | None:
    """Return the input whose tree this output mirrors, if there is one."""
    return output.carried if isinstance(output.carried, Hdf5Input) else None


def _as_keras_does(array: Header, name: str, source: Hdf5Input | None) -> bool:
    """Say whether this is bfloat16 to store as opaque pairs of bytes, with an attribute `dtype`."""
    if source is None or array.dtype is not BFLOAT16:
        return False
    return source.program is conventions.KERAS or name in source.keras_bfloat16


def _record(entry: Entry[Header], source: Hdf5Input | None) -> str | None:
    native = entry.values.dtype.in_numpy or _as_keras_does(entry.values, entry.name, source)
    return record.describe(entry, native)


def _new_file(path: str, source: Hdf5Input | None) -> Any:
    options, access = h5p.create(h5p.FILE_CREATE), h5p.create(h5p.FILE_ACCESS)
    options.set_obj_track_times(False)
    if source:
        root = source.open("").get_create_plist()
        options.set_userblock(source.file.userblock_size)
        options.set_link_creation_order(root.get_link_creation_order())
        options.set_attr_creation_order(root.get_attr_creation_order())
    # 1.8 is the oldest format that holds attributes over 64 KiB.
    access.set_libver_bounds(h5f.LIBVER_V18, h5f.LIBVER_LATEST)
    access.set_file_locking(False, False)
    # What these two buffers hold is written when its dataset is closed. If the disk is full then,
    # HDF5 is left with a half-closed dataset, and crashes. So they get no room.
    access.set_cache(0, 1, 0, 1.0)
    access.set_sieve_buf_size(0)
    return h5py.File(h5f.create(os.fsencode(path), h5f.ACC_TRUNC, fcpl=options, fapl=access))


class _Builder:
    """`begin` makes the tree. `finish` adds chunked data and attributes, once values are there."""

    def __init__(self, output: Output, path: str, file: File, spool: Spool) -> None:
        self._output, self._file, self._spool = output, file, spool
        self._source = _tree(output)
        # Chunked datasets wait in the spool, as tiles of these extents, until the end.
        self._chunked: dict[str, tuple[Region, Shape]] = {}
        self._changes: dict[str, Mapping[str, NDArray | None]] = {}  # to each tensor's attributes
        self.h5: Any = None
        self._links = h5p.create(h5p.LINK_CREATE)
        self._links.set_create_intermediate_group(True)
        self._links.set_char_encoding(h5t.CSET_UTF8)
        with self.writing():
            self.h5 = _new_file(path, self._source)

    @contextmanager
    def writing(self) -> Iterator[None]:
        origin = f" from {self._source.label}, which may be damaged" if self._source else ""
        try:
            with objects.explained(self._output.target, f"could not be written{origin}"):
                yield
        except InputError:
            # HDF5 mostly tells of a full disk in words alone. A write of our own gives the cause.
            end = os.fstat(self._file.stream.fileno()).st_size
            self._file.write(max(end, self.h5.id.get_filesize() if self.h5 else 0), bytes(PIECE))
            raise

    def begin(self) -> Writers:
        source, writers = self._source, {}
        entries = {entry.name: entry for entry in self._output.entries}
        for name, node in source.nodes.items() if source else ():
            if name in entries:
                writers[name] = self._create(entries.pop(name))
            elif source and name and node.kind != "array":
                self._mirror(source, name)
        writers |= {name: self._create(entry) for name, entry in entries.items()}
        self.h5.flush()
        self._file.allocate(0, self.h5.id.get_filesize())
        return writers

    def finish(self, writers: Writers) -> None:
        for name, (region, extents) in self._chunked.items():
            assert self._source is not None  # only an input's chunks make an output chunked
            self._source.worker.submit(_write_tiles, self.h5.id, name, region, extents).result()
        if self._source:
            self._copy_attributes(self._source, writers)
        for name, entry in writers.items():
            if text := _record(entry, self._source):
                dataset = h5d.open(self.h5.id, encoded(normal(name)))
                objects.write_attribute(dataset, record.KEY, text)
                for role, part in entry.parameters.items():
                    if isinstance(part, Memory):
                        objects.write_attribute(dataset, role, part.data.reshape(()))
        user_block = self.h5.userblock_size
        self.h5.flush()
        self.h5.close()
        if self._source:
            self._file.copy(0, self._source.input_file, 0, user_block)
            self._source.finish()  # again, as it has been read since

    def _mirror(self, source: Hdf5Input, name: str) -> None:
        node, path, links = source.nodes[name], encoded(name), self.h5.id.links
        if node.kind == "group":
            old, options = source.open(name).get_create_plist(), h5p.create(h5p.GROUP_CREATE)
            options.set_obj_track_times(False)
            options.set_link_creation_order(old.get_link_creation_order())
            options.set_attr_creation_order(old.get_attr_creation_order())
            h5g.create(self.h5.id, path, self._links, options)
        elif node.kind == "other":
            others.create(source.open(name), self.h5.id, path, self._links)
        elif node.kind == "soft":
            links.create_soft(path, encoded(node.target), self._links)
        elif node.kind == "external":
            links.create_external(path, encoded(node.file), encoded(node.target), self._links)
        elif not node.target or encoded(node.target) in self.h5.id:
            links.create_hard(path, self.h5.id, encoded(node.target), self._links)

    def _create(self, entry: Entry[Header]) -> Entry[Writer]:
        if self._source:
            self._changes[entry.name] = self._source.revision(entry).changes

        def make(name: str, part: Header) -> Writer:
            if part is not entry.values and part.shape == ():
                return Memory(part.dtype, ())
            return self._dataset(name, part, is_values=part is entry.values)

        return record.rebuilt(entry, make)

    def _dataset(self, name: str, array: Header, is_values: bool) -> Writer:
        shape, source = array.stored_shape, self._source
        options, largest = h5p.create(h5p.DATASET_CREATE), shape
        options.set_obj_track_times(False)
        keras = is_values and _as_keras_does(array, name, source)
        kind = h5t.py_create(np.dtype("V2") if keras else array.dtype.storage, logical=True)
        if source and is_values and name in source.entries:
            old = source.open(name)
            largest = _inherit(old, array, options)
            fill = self._changes[name].get(conventions.FILL, conventions.fill_value(old))
            if fill is not None and not keras:
                options.set_fill_value(fill)
            is_copy = array is source.entries[name].values
            if is_copy and objects.has_bits(old.get_type()):  # PyTables' booleans
                kind = old.get_type()
        chunked = options.get_layout() == h5d.CHUNKED
        if chunked:  # this makes HDF5 build each chunk in memory, and not write it value by value
            options.set_fill_time(h5d.FILL_TIME_ALLOC)
        else:
            options.set_alloc_time(h5d.ALLOC_TIME_EARLY)
            options.set_fill_time(h5d.FILL_TIME_NEVER)
        space, path = h5s.create_simple(shape, largest), encoded(normal(name))
        dataset = h5d.create(self.h5.id, path, kind, space, options, self._links)
        if keras:
            objects.write_attribute(dataset, "dtype", "bfloat16")
        if not (chunked and array.size):
            offset = dataset.get_offset() if array.size else 0
            return Region(array.dtype, array.shape, self._file, offset)
        place = self._spool.reserve(array.nbytes)
        extents = tiles.extents(shape, options, _TILE_BYTES // array.dtype.storage.itemsize)
        self._chunked[name] = Region(record.bits_of(array.dtype), shape, *place), extents
        region = Region(array.dtype, array.shape, *place)
        return region if staging.in_c_order(shape, extents) else staging.Tiled(region, extents)

    def _copy_attributes(self, source: Hdf5Input, writers: Writers) -> None:
        """Copy the attributes. This comes last, because a reference can point to any object."""
        for name, node in source.nodes.items():
            kept = node.kind in ("group", "other") or (name in writers and name in source.entries)
            if kept and name in source.attributes:
                changes = {**self._changes.get(name, {})}
                changes |= dict.fromkeys(source.own_attributes(name))
                new = h5o.open(self.h5.id, encoded(name))
                objects.copy_attributes(source.open(name), new, changes, self._relink)
            if node.kind == "other":
                others.complete(source.open(name), self.h5.id, encoded(name), self._relink)

    def _relink(self, reference: Any) -> Any:
        assert self._source is not None
        name, region = self._source.target_of(reference) or (None, None)
        kind = h5r.OBJECT if region is None else h5r.DATASET_REGION
        with suppress(KeyError, ValueError):  # what it pointed to is not in the output
            if name is not None:
                return h5r.create(self.h5.id, encoded(name), kind, region)
        return type(reference)()


def _write_tiles(file: Handle, name: str, spooled: Region, extents: Shape) -> None:
    dataset, position = h5d.open(file, encoded(name)), 0
    for box in staging.boxes(spooled.shape, extents):
        data = staging.empty_box(spooled.dtype, box)
        spooled.read(position, data.size, data.reshape(-1))
        dataset.write(*tiles.selection(dataset, box), data, dataset.get_type())
        position += data.size


def _inherit(old: Handle, array: Header, options: Handle) -> tuple[int, ...]:
    """Give `options` the old dataset's chunks and filters. Returns the shape it may grow to."""
    storage, shape = old.get_create_plist(), array.stored_shape
    options.set_attr_creation_order(storage.get_attr_creation_order())
    if storage.get_layout() != h5d.CHUNKED or (old.shape != shape and not array.size):
        return shape
    same = old.shape == shape
    options.set_chunk(
        storage.get_chunk() if same else staging.grown(shape, (1,) * len(shape), _CHUNK_VALUES)
    )
    filters = list(map(storage.get_filter, range(storage.get_nfilters())))
    deflated = any(number == h5z.FILTER_DEFLATE for number, *_ in filters)
    for number, flags, values, _ in filters:
        if number in _KEPT_FILTERS:
            options.set_filter(number, flags, values)
        elif not deflated:
            options.set_deflate(4)
            deflated = True
    return tuple(old.get_space().get_simple_extent_dims(True)) if same else shape
