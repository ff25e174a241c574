"""Reading HDF5: h5py walks the tree, and contiguous data comes straight from the file."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, Literal, NamedTuple

import h5py
from h5py import h5a, h5d, h5g, h5l, h5o, h5r, h5t

from qtool import system
from qtool.arrays import Entry, Header, Memory, Reader
from qtool.errors import InputError
from qtool.formats import limits, record
from qtool.formats.base import FileInput, Input, Opaque, ReadOptions, listed
from qtool.formats.hdf5 import conventions, external, objects, others, tiles
from qtool.formats.hdf5.objects import Handle, decoded, encoded
from qtool.storage import staging
from qtool.storage.disk import Cursor, Region, identity
from qtool.storage.input_file import InputFile
from qtool.storage.sink import is_stream
from qtool.types.dtype import DType, NDArray
from qtool.types.table import BFLOAT16, TYPES

# Bytes. No chunk is visited twice, but HDF5 reads one that does not fit value by value, unless it
# is a whole tile. Any chunk that shares a tile with others fits.
_CHUNK_CACHE = staging.BOX_BYTES // 2
_NOT_NUMBERS = {h5t.STRING: "text", h5t.COMPOUND: "compound data", h5t.ENUM: "an enumeration"}
_NOT_NUMBERS |= {h5t.OPAQUE: "opaque bytes", h5t.REFERENCE: "references"}


class Node(NamedTuple):
    """One name in the tree. An "array" is a tensor or a parameter; "hard" is a second name."""

    kind: Literal["group", "array", "other", "hard", "soft", "external"]
    target: str = ""  # of a link
    file: str = ""  # of an external link that leads nowhere


class Hdf5Input(FileInput):
    """An open HDF5 file, with all that a writer needs to mirror its tree."""

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        super().__init__(file, ".h5", container=True)
        self._options = options
        self.nodes = {"": Node("group")}  # parents come before their children
        self.first_names: dict[tuple[int, int], str] = {}  # by address
        self.attributes: dict[str, list[str]] = {}  # their names, for each object that has any
        self.keras_bfloat16: set[str] = set()
        self.others: dict[str, str] = {}
        self.refusals: dict[str, str] = {}
        self.reserved: dict[str, str] = {}
        self.unscalable: dict[str, str] = {}
        self._arrays: dict[str, Reader] = {}
        self._undescribed: set[str] = set()  # datasets with no attribute and no fill value
        self.records: dict[str, str] = {}
        self._linked: list[Handle] = []  # objects in other files: open, their addresses stay valid
        self._other_files: list[InputFile] = []  # all that hold data, to see if one changes
        # One thread decodes and encodes all tiles. On many in turn, the allocator would keep
        # HDF5's freed memory for each. On the main one, a signal would wait for a long call, and
        # then be raised in one of h5py's finalizers, where Python drops exceptions.
        self.worker = ThreadPoolExecutor(1)
        self._has_refused_links = False  # external links, without --follow-external
        with self.reading():
            name = str(file.path or "-")
            # HDF5 needs the name to find other files, and is faster with it.
            locks = system.LIBRARIES_LOCK_FILES and not options.follow_external
            opened = Cursor(file, file.size) if locks or is_stream(name) else name
            self.file = h5py.File(opened, "r", rdcc_nbytes=_CHUNK_CACHE)
            try:
                self._load()
            except BaseException:
                self.file.close()
                raise

    def reading(self) -> AbstractContextManager[None]:
        return objects.explained(self.label, "is a truncated or damaged HDF5 file")

    def open(self, name: str) -> Handle:
        return h5o.open(self.file.id, encoded(name))

    def pick(self, name: str) -> None:
        path = objects.normal(name)
        first = self._resolved(path) or path
        for refused, reason in self.refusals.items():
            if first == refused or path.startswith(refused + "/"):
                raise InputError(reason)
        self.aliases = {path: first}
        for reasons in (self.reserved, self.unscalable):
            if first in reasons:
                reasons[path] = reasons[first]
        super().pick(path)

    def cautions(self, results: Sequence[Entry[Header]]) -> list[str]:
        if not self.container:
            return []
        converted = [entry for entry in results if self.is_converted(entry)]
        tensors: dict[str, list[str]] = {}  # by what there is to say about them
        with self.reading():
            for entry in converted:
                for caution in self.revision(entry).cautions:
                    tensors.setdefault(caution, []).append(entry.name)
        warnings = [f"{listed(names)}: {caution}" for caution, names in tensors.items()]
        return warnings + (conventions.unreadable(self.program, converted) if self.program else [])

    def is_converted(self, result: Entry[Header]) -> bool:
        """Say whether this result is one of the tensors here, and more than a copy of it."""
        return result.name in self.entries and result.values is not self.entries[result.name].values

    def revision(self, result: Entry[Header]) -> conventions.Revision:
        if not self.is_converted(result) or result.name in self._undescribed:
            return conventions.Revision({}, [])
        return conventions.revise(self.open(result.name), self.entries[result.name], result)

    def opaque(self, name: str) -> Opaque:
        node = self.nodes[name]
        if node.kind == "external":
            return Opaque(f"{self.others[name]} at {node.target!r}", ())
        with self.reading():
            return Opaque(others.description(self.open(name)), self._pieces(name))

    def target_of(self, reference: Any) -> tuple[str, Handle | None] | None:
        """Return the name and any region that a reference points to, or None."""
        try:
            name = self.first_names[objects.address(h5r.dereference(reference, self.file.id))]
            has_region = isinstance(reference, h5py.RegionReference)
            return name, h5r.get_region(reference, self.file.id) if has_region else None
        except (KeyError, TypeError, ValueError):
            return None

    def missing_from(self, suffix: str) -> list[str]:
        if suffix == self.suffix:
            return []
        names = (name for name in self.attributes if self.nodes[name].kind != "hard")
        holders = [name or "/" for name in names if self.users_attributes(name)]
        return super().missing_from(suffix) + [f"the attributes of {name!r}" for name in holders]

    def own_attributes(self, name: str) -> set[str]:
        """Return the attributes that say what a dataset's bytes mean, and so go stale with them."""
        own = {"dtype"} if name in self.keras_bfloat16 else set()
        if name in self.records and name in self.entries:
            own |= {record.KEY, *self.entries[name].parameters}
        return own

    def users_attributes(self, name: str) -> set[str]:
        return set(self.attributes.get(name, ())) - self.own_attributes(name)

    def finish(self) -> None:
        super().finish()
        for file in self._other_files:
            file.check_unchanged()

    def close(self) -> None:
        self.worker.shutdown(cancel_futures=True)
        self._linked.clear()
        for file in self._other_files:
            file.close()
        self.file.close()
        super().close()

    def _load(self) -> None:
        root = self.open("")
        self._file_number = objects.address(root)[0]
        self.first_names[objects.address(root)] = ""
        self.attributes[""] = objects.attribute_names(root)
        self._walk(root, "")
        links = (name for name, node in self.nodes.items() if node.kind in ("hard", "soft"))
        resolved = ((name, self._resolved(name)) for name in links)
        self.aliases = {name: first for name, first in resolved if first and first in self._arrays}
        self.entries = {name: Entry(name, array) for name, array in self._arrays.items()}
        self._names = {name: [name] for name in self.records}
        for name, first in self.aliases.items():
            self._names.get(first, []).append(name)
        for name, text in self.records.items():
            where, find = f"{self.label}: {name!r}", partial(self._parameter, name)
            self.entries[name] = record.restore(name, text, self._arrays[name], find, where)
        self.program = conventions.program_of(self.attributes)
        if {"layers", "vars"} <= self.nodes.keys() or self.label.endswith(".weights.h5"):
            self.program = conventions.KERAS  # whose files of weights have no sign of their own
        self._reserve()

    def _reserve(self) -> None:
        """Note the tensors that the file's own program needs as they are."""
        for name in self.entries:
            if self.program or name in self.attributes:
                dataset = self.open(name)
                if reason := conventions.structure(name, dataset, self.attributes, self.program):
                    self.reserved[name] = reason
                for path in conventions.coordinates_named(name, dataset):
                    self.reserved[self.aliases.get(path, path)] = conventions.COORDINATES
        for name in self.records:  # qtool's own codes, whatever attributes they have come with
            self.reserved.pop(name, None)
            self.unscalable.pop(name, None)

    def _parameter(self, name: str, role: str) -> Reader | None:
        """Return a tensor's scale or offset: the dataset NAME.ROLE, or else its attribute ROLE."""
        for alias in self._names[name]:  # it lies beside the name that was first when written
            if f"{alias}.{role}" in self.entries and f"{alias}.{role}" not in self.records:
                return self.entries.pop(f"{alias}.{role}").values
        value = objects.read_attribute(self.open(name), role)
        if value is None or value.shape or value.dtype.name not in TYPES:
            return None
        dtype = TYPES[value.dtype.name]
        return Memory(dtype, (), value.astype(dtype.storage).reshape(1))

    def _resolved(self, name: str) -> str | None:
        """Return the first name of the object that `name` leads to."""
        node = self.nodes.get(name)
        if node and node.kind != "soft":
            return node.target if node.kind == "hard" else name
        if self._has_refused_links:  # following this link might open another file
            return objects.normal(node.target) if node and node.target.startswith("/") else None
        try:
            return self.first_names.get(objects.address(self.open(name)))
        except (KeyError, RuntimeError, ValueError):  # a link to nothing, or a cycle of them
            return None

    def _walk(self, group: Handle, prefix: str) -> None:
        limits.at_most(prefix.count("/"), limits.NESTING, "levels of groups", self.label)
        limits.at_most(len(self.nodes) + len(group), limits.TENSORS, "objects", self.label)
        tracked = group.get_create_plist().get_link_creation_order()
        links: list[tuple[bytes, int]] = []
        order = h5py.h5.INDEX_CRT_ORDER if tracked else h5py.h5.INDEX_NAME
        group.links.iterate(lambda n, link: links.append((n, link.type)), info=True, idx_type=order)
        for link, kind in links:
            name = prefix + decoded(link)
            handle = self._follow(group, link, kind, name)
            if handle is None:
                continue
            place = objects.address(handle)
            if attributes := objects.attribute_names(handle):
                self.attributes[name] = attributes
            if (first := self.first_names.setdefault(place, name)) != name:
                self.nodes[name] = Node("hard", first)
            elif isinstance(handle, h5g.GroupID):
                self.nodes[name] = Node("group")
                self._walk(handle, name + "/")
            elif isinstance(handle, h5d.DatasetID):
                self._add(name, handle, inside=place[0] == self._file_number)
            else:
                self.nodes[name], self.others[name] = Node("other"), "a named type"

    def _follow(self, group: Handle, link: bytes, kind: int, name: str) -> Handle | None:
        """Return the object behind a link, or None if the link itself is what is mirrored."""
        if kind == h5l.TYPE_HARD:
            return h5o.open(group, link)
        if kind == h5l.TYPE_SOFT:
            self.nodes[name] = Node("soft", decoded(group.links.get_val(link)))
            if objects.address(group)[0] != self._file_number:  # its path is one of another file
                with suppress(KeyError, RuntimeError):
                    return h5o.open(group, link)
            return None
        file, target = map(decoded, group.links.get_val(link))
        self.nodes[name] = Node("external", target, file)
        if not self._options.follow_external:
            self._has_refused_links = True
            self._refuse_external(name, file)
            return None
        try:
            handle = h5o.open(group, link)
        except (KeyError, RuntimeError):
            self.others[name] = f"a link to nothing in {file!r}"
            return None
        self._linked.append(handle)
        self._watch(os.fsdecode(h5py.h5f.get_name(handle)))
        return handle

    def _watch(self, path: str) -> None:
        """Count another file as part of this input."""
        if identity(os.stat(path)) not in self.identities:
            self._other_files.append(InputFile(os.path.abspath(path), None))
            self.identities |= {self._other_files[-1].identity}

    def _refuse_external(self, name: str, file: str) -> None:
        self.refusals[name] = (
            f"{self.label}: the data of {name!r} lives in the file {file!r}: if that may be "
            "read, give --follow-external"
        )

    def _add(self, name: str, dataset: Handle, inside: bool) -> None:
        """Enter a dataset. `inside`: whether it is in this file, and not in one linked to."""
        kind, storage = dataset.get_type(), dataset.get_create_plist()
        local = self._check_storage(name, dataset, storage)
        dtype = None if dataset.shape is None else self._dtype(name, dataset, kind)
        if dtype is None:
            self.nodes[name] = Node("other")
            self.others[name] = _NOT_NUMBERS.get(kind.get_class(), "data of another kind")
            if (numpy_type := objects.numpy_type(dataset)) is not None and numpy_type.kind == "c":
                self.others[name] = "complex data"
            return
        self.nodes[name] = Node("array")
        if problem := objects.missing_filter(storage):
            self.refusals[name] = f"{self.label}: {name!r} {problem}"
        elif not h5a.get_num_attrs(dataset) and conventions.fill_value(dataset) is None:
            self._undescribed.add(name)
        elif conventions.marks_missing_data(dataset):
            self.unscalable[name] = conventions.MISSING
        shape = limits.checked_shape(dataset.shape, f"{self.label}: {name!r}")
        opaque = kind.get_class() == h5t.OPAQUE
        array: Reader = Region(dtype, shape, self.input_file, 0)
        plain = inside and local and storage.get_layout() == h5d.CONTIGUOUS
        plain = plain and (opaque or kind == h5t.py_create(dataset.dtype))
        if plain and array.size and dataset.get_storage_size() == array.nbytes:
            offset = dataset.get_offset()
            self.input_file.require(offset + array.nbytes)
            array = Region(dtype, shape, self.input_file, offset, not dataset.dtype.isnative)
        else:
            extents = tiles.extents(shape, storage, staging.BOX_BYTES // dtype.storage.itemsize)
            decode = partial(self._decode, name, dtype)
            array = staging.decoded(dtype, shape, extents, decode, self.input_file.scratch)
        self._arrays[name] = array
        if (text := objects.read_text(dataset, record.KEY)) and record.is_record(text):
            self.records[name] = text

    def _dtype(self, name: str, dataset: Handle, kind: Handle) -> DType | None:
        if kind.get_class() == h5t.OPAQUE:
            if kind.get_size() == 2 and objects.read_text(dataset, "dtype") == "bfloat16":
                self.keras_bfloat16.add(name)
                return BFLOAT16
            given = self._options.dtype
            return given if given and given.bits == 8 * kind.get_size() else None
        dtype = objects.numpy_type(dataset)
        if dtype is None or (kind.get_class() == h5t.ENUM and dtype.kind != "b"):
            return None
        return TYPES.get(dtype.name)

    def _check_storage(self, name: str, dataset: Handle, storage: Handle) -> bool:
        """Say whether the data is in the dataset's own file.

        If not, it must be allowed, and there.
        """
        files = external.file_names(storage)
        if files and not self._options.follow_external:
            self._refuse_external(name, files[0])
            return False
        for file, found in external.find_files(dataset, storage) if files else ():
            if found:
                self._watch(found)
            else:  # HDF5 would give fill values for a virtual dataset, without a word
                self.refusals[name] = f"{self.label}: the data of {name!r} is missing in {file!r}"
        return not files

    def _pieces(self, name: str) -> Iterator[bytes]:
        def locate(reference: Any) -> str:
            target, region = self.target_of(reference) or (None, None)
            return repr((target, region and region.encode()))

        with objects.explained(f"{self.label}: {name!r}", "is damaged"):
            if isinstance(dataset := self.open(name), h5d.DatasetID) and dataset.shape is not None:
                if problem := objects.missing_filter(dataset.get_create_plist()):
                    raise InputError(f"{self.label}: {name!r} {problem}")
                del dataset  # so that it can be opened with other settings
                yield from others.pieces(
                    external.open_dataset(self.file.id, name), locate, self.input_file.scratch
                )

    def _decode(self, name: str, dtype: DType, box: staging.Box) -> NDArray:
        return self.worker.submit(self._read_box, name, dtype, box).result()

    def _read_box(self, name: str, dtype: DType, box: staging.Box) -> NDArray:
        data = staging.empty_box(dtype, box)
        with objects.explained(f"{self.label}: {name!r}", "is damaged"):
            dataset = external.open_dataset(self.file.id, name)
            in_memory = objects.memory_type(dataset, data.dtype)
            dataset.read(*tiles.selection(dataset, box), data, in_memory)
        return data


def read(file: InputFile, options: ReadOptions) -> Input:
    return Hdf5Input(file, options)
