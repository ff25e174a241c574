"""Writing HDF5: h5py builds the tree, and threads write contiguous data straight into the file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5g, h5o, h5p, h5r, h5s, h5t, h5z

from qtool.arrays import Entry, Header, Memory, Writer
from qtool.errors import InputError
from qtool.formats import hdf5_objects as objects
from qtool.formats import limits, record
from qtool.formats.base import Output, Writers
from qtool.formats.hdf5_input import CHUNK_CACHE, Hdf5Input, selection
from qtool.formats.hdf5_objects import Handle, encoded, normal
from qtool.storage import staging
from qtool.storage.disk import File, Region, Spool
from qtool.storage.sink import new_file, spool_folder, whole_file
from qtool.types.table import BFLOAT16

# Filters that lose nothing and suit any type: deflate, shuffle, Fletcher-32, bzip2, LZF, Blosc,
# LZ4 and Zstandard. Deflate takes the place of any other.
_KEPT_FILTERS = (1, 2, 3, 307, 32000, 32001, 32004, 32015)
_CHUNK_VALUES = 1 << 18  # where the input's chunks do not fit the output's shape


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
        if source and entry.name in source.with_attributes and _record(entry, source):
            with source.reading():
                theirs = set(objects.attribute_names(source.open(entry.name)))
                theirs -= _own_attributes(source, entry.name)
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
    return output.carried if isinstance(output.carried, Hdf5Input) else None


def _as_keras_does(array: Header, name: str, source: Hdf5Input | None) -> bool:
    """Whether this is bfloat16 to store as opaque pairs of bytes, with an attribute `dtype`."""
    wanted = source is not None and (source.keras or name in source.keras_bfloat16)
    return array.dtype is BFLOAT16 and wanted


def _record(entry: Entry[Header], source: Hdf5Input | None) -> str | None:
    native = entry.values.dtype.in_numpy or _as_keras_does(entry.values, entry.name, source)
    return record.describe(entry, native)


def _own_attributes(source: Hdf5Input, name: str) -> set[str]:
    """The attributes that say what a dataset's bytes mean, and so go stale with them."""
    own = {"dtype"} if name in source.keras_bfloat16 else set()
    if name in source.records:
        own |= {record.KEY, *source.entries[name].parameters}
    return own


class _Builder:
    def __init__(self, output: Output, path: str, file: File, spool: Spool) -> None:
        self._output, self._file, self._spool = output, file, spool
        self._source = _tree(output)
        self._chunked: dict[str, Region] = {}  # waiting in the spool, to be compressed at the end
        self._links = h5p.create(h5p.LINK_CREATE)
        self._links.set_create_intermediate_group(True)
        self._links.set_char_encoding(h5t.CSET_UTF8)
        root = self._source.open("").get_create_plist() if self._source else None
        with self.writing():
            self.h5 = h5py.File(
                path,
                "w",
                libver=("v108", "latest"),  # the oldest format that holds attributes over 64 KiB
                userblock_size=self._source.file.userblock_size if self._source else 0,
                track_order=bool(root and root.get_link_creation_order()),
                locking=False,
                rdcc_nbytes=CHUNK_CACHE,
            )

    def writing(self) -> AbstractContextManager[None]:
        origin = f" from {self._source.label}, which may be damaged" if self._source else ""
        return objects.explained(self._output.target, f"could not be written{origin}")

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
        for name, region in self._chunked.items():
            self._compress(h5d.open(self.h5.id, encoded(name)), region)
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
        self.h5.close()
        if self._source:
            self._file.copy(0, self._source.source, 0, user_block)

    def _mirror(self, source: Hdf5Input, name: str) -> None:
        node, path, links = source.nodes[name], encoded(name), self.h5.id.links
        if node.kind == "group":
            old, options = source.open(name).get_create_plist(), h5p.create(h5p.GROUP_CREATE)
            options.set_obj_track_times(False)
            options.set_link_creation_order(old.get_link_creation_order())
            options.set_attr_creation_order(old.get_attr_creation_order())
            h5g.create(self.h5.id, path, self._links, options)
        elif node.kind == "other":
            objects.copy_without_attributes(source.open(name), self.h5.id, path, self._links)
        elif node.kind == "soft":
            links.create_soft(path, encoded(node.target), self._links)
        elif node.kind == "external":
            links.create_external(path, encoded(node.file), encoded(node.target), self._links)
        elif not node.target or encoded(node.target) in self.h5.id:
            links.create_hard(path, self.h5.id, encoded(node.target), self._links)

    def _create(self, entry: Entry[Header]) -> Entry[Writer]:
        def make(name: str, part: Header) -> Writer:
            if part is not entry.values and part.shape == ():
                return Memory(part.dtype, ())
            return self._dataset(name, part, is_values=part is entry.values)

        return record.rebuilt(entry, make)

    def _dataset(self, name: str, array: Header, is_values: bool) -> Region:
        shape, source = array.stored_shape, self._source
        options, largest = h5p.create(h5p.DATASET_CREATE), shape
        options.set_obj_track_times(False)
        if source and is_values and name in source.entries:
            largest = _inherit(source.open(name), array, options)
        chunked = options.get_layout() == h5d.CHUNKED
        if not chunked:
            options.set_alloc_time(h5d.ALLOC_TIME_EARLY)
            options.set_fill_time(h5d.FILL_TIME_NEVER)
        keras = is_values and _as_keras_does(array, name, source)
        kind = h5t.py_create(np.dtype("V2") if keras else array.dtype.storage, logical=True)
        space, path = h5s.create_simple(shape, largest), encoded(normal(name))
        dataset = h5d.create(self.h5.id, path, kind, space, options, self._links)
        if keras:
            objects.write_attribute(dataset, "dtype", "bfloat16")
        if not (chunked and array.size):
            offset = dataset.get_offset() if array.size else 0
            return Region(array.dtype, array.shape, self._file, offset)
        place = self._spool.reserve(array.nbytes)
        self._chunked[name] = Region(record.bits_of(array.dtype), shape, *place)
        return Region(array.dtype, array.shape, *place)

    def _compress(self, dataset: Handle, region: Region) -> None:
        """Write boxes of whole chunks, so that each is encoded once."""
        values = staging.BOX_BYTES // region.dtype.storage.itemsize
        extents = staging.grown(region.shape, dataset.get_create_plist().get_chunk(), values)
        for box in staging.boxes(region.shape, extents):
            data = staging.gather(region, box)
            dataset.write(*selection(dataset, box), data, dataset.get_type())

    def _copy_attributes(self, source: Hdf5Input, writers: Writers) -> None:
        """Last of all, because a reference can point to any object."""
        for name, node in source.nodes.items():
            kept = node.kind in ("group", "other") or (name in writers and name in source.entries)
            if kept and name in source.with_attributes:
                new, own = h5o.open(self.h5.id, encoded(name)), _own_attributes(source, name)
                objects.copy_attributes(source.open(name), new, own, self._relink)
            if node.kind == "other" and _has_references(old := source.open(name)):
                value = objects.relinked(h5py.Dataset(old)[...], self._relink)
                h5d.open(self.h5.id, encoded(name)).write(h5s.ALL, h5s.ALL, value)

    def _relink(self, reference: Any) -> Any:
        assert self._source is not None
        old = self._source.file.id
        try:
            name = self._source.first_names[objects.address(h5r.dereference(reference, old))]
            if isinstance(reference, h5py.RegionReference):
                region = h5r.get_region(reference, old)
                return h5r.create(self.h5.id, encoded(name), h5r.DATASET_REGION, region)
            return h5r.create(self.h5.id, encoded(name), h5r.OBJECT)
        except (KeyError, TypeError, ValueError):  # it is null, or what it pointed to is gone
            return type(reference)()


def _has_references(handle: Handle) -> bool:
    has_values = isinstance(handle, h5d.DatasetID) and handle.shape is not None
    return has_values and bool(handle.get_type().detect_class(h5t.REFERENCE))


def _inherit(old: Handle, array: Header, options: Handle) -> tuple[int, ...]:
    """Give `options` the old dataset's chunks and filters. Returns the shape it may grow to."""
    storage, shape = old.get_create_plist(), array.stored_shape
    options.set_attr_creation_order(storage.get_attr_creation_order())
    if (
        old.dtype == array.dtype.storage
        and storage.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    ):
        fill = np.zeros(1, old.dtype)
        storage.get_fill_value(fill)
        options.set_fill_value(fill)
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
