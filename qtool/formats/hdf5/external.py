"""Datasets whose data lies in other files: external storage, and virtual datasets."""

from __future__ import annotations

import os
from collections.abc import Iterator

import h5py
from h5py import h5d, h5f, h5o, h5p

from qtool.formats.hdf5.objects import Handle, decoded, encoded


def file_names(storage: Handle) -> list[str]:
    """Return the files that hold a dataset's data, as its creation properties name them."""
    if storage.get_layout() == h5d.VIRTUAL:
        return [storage.get_virtual_filename(i) for i in range(storage.get_virtual_count())]
    return [decoded(storage.get_external(i)[0]) for i in range(storage.get_external_count())]


def find_files(dataset: Handle, storage: Handle) -> Iterator[tuple[str, str | None]]:
    """Pair each file of `file_names` with its path, or with None if its data is missing."""
    own = os.fsdecode(h5f.get_name(dataset))
    for i, name in enumerate(file_names(storage)):
        places = [own] if name == "." else [os.path.join(os.path.dirname(own), name), name]
        path = next(filter(os.path.isfile, places), None)
        if path and storage.get_layout() == h5d.VIRTUAL:
            with h5py.File(path, "r") as other:
                path = path if storage.get_virtual_dsetname(i) in other else None
        yield name, path


def open_dataset(file: Handle, name: str) -> Handle:
    """Open a dataset for reading. HDF5 alone would seek external storage in the current folder."""
    dataset = h5o.open(file, encoded(name))
    storage = dataset.get_create_plist()
    if storage.get_external_count():
        folder = os.path.dirname(os.path.abspath(h5f.get_name(dataset)))
        if os.path.exists(os.path.join(folder, storage.get_external(0)[0])):
            dataset.close()
            access = h5p.create(h5p.DATASET_ACCESS)
            access.set_efile_prefix(folder)
            return h5d.open(file, encoded(name), access)
    return dataset
