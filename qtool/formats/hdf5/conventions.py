"""What NetCDF, PyTables, pandas, MATLAB and Keras mean by their names and attributes.

This decides which datasets are left alone, and how attributes follow a tensor to its new type.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from h5py import h5d, h5t

from qtool.arrays import Entry, Header
from qtool.formats.base import listed
from qtool.formats.hdf5 import objects
from qtool.formats.hdf5.objects import Handle
from qtool.ops.base import Chunk
from qtool.ops.cast import Cast
from qtool.types.dtype import DType, NDArray
from qtool.types.table import TYPES

FILL = "the fill value"  # a dataset's own, which is treated like an attribute of this name
# Attributes in the tensor's own type. A marker is a value that stands for missing data.
_MARKERS = (FILL, "_FillValue", "missing_value")
_RANGES = ("valid_range", "valid_min", "valid_max", "actual_range", "flag_values", "flag_masks")
_PACKING = ("scale_factor", "add_offset", "_Unsigned")  # NetCDF readers apply these to the values
_LEAST_MARKER = 999  # a fill value of this size or more (-999, 1e20) is taken for a marker

# Reasons to leave a dataset alone.
COORDINATES = "coordinates must stay exact for the data along them to be found"
MISSING = "a value such as -9999 marks missing data there, and would be scaled like a measurement"

_MATLAB_CLASSES = {"float64": "double", "float32": "single", "bool": "logical"}
_MATLAB_CLASSES |= {f"{u}int{bits}": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)}
_PYTABLES_HIDDEN = re.compile(r"(^|/)_[ip]_")
_PANDAS_VALUES = re.compile(r"(block\d+_)?values")


class Program(NamedTuple):
    """A program that keeps its data in HDF5."""

    name: str
    signs: tuple[str, ...]  # attributes, any of which shows that it wrote the file
    types: Collection[str]  # that it reads as numbers


_NUMBERS = _MATLAB_CLASSES.keys() - {"bool"}
KERAS = Program("Keras", ("keras_version",), {*_NUMBERS, "bool", "float16", "bfloat16"})
PYTABLES = Program("PyTables", ("PYTABLES_FORMAT_VERSION",), {*_NUMBERS, "bool", "float16"})
_PROGRAMS = (
    KERAS,
    PYTABLES,
    Program("NetCDF", ("_NCProperties", "_Netcdf4Dimid", "_nc3_strict"), _NUMBERS),
    Program("MATLAB", ("MATLAB_class",), _MATLAB_CLASSES),
)


def program_of(attributes: Mapping[str, Collection[str]]) -> Program | None:
    """Return the program that wrote a file, from the names of each of its objects' attributes."""
    found = set().union(*attributes.values())
    return next((program for program in _PROGRAMS if found.intersection(program.signs)), None)


def coordinates_named(name: str, dataset: Handle) -> Iterator[str]:
    """Yield the paths at which a NetCDF variable's coordinates may lie."""
    for attribute in ("coordinates", "bounds", "climatology"):
        for word in (objects.read_text(dataset, attribute) or "").split():
            group = name
            while group:
                group = posixpath.dirname(group)
                yield objects.normal(posixpath.normpath(posixpath.join(group, word)))


def structure(
    name: str, dataset: Handle, attributes: Mapping[str, Collection[str]], program: Program | None
) -> str | None:
    """Return why converting this dataset would break its file, if it would."""
    group, _, last = name.rpartition("/")
    own, groups = attributes.get(name, ()), attributes.get(group, ())
    if "CLASS" in own and objects.read_text(dataset, "CLASS") == "DIMENSION_SCALE":
        return COORDINATES
    if any(attribute in own for attribute in _PACKING):
        return "readers apply the attributes scale_factor, add_offset or _Unsigned to such values"
    if program is PYTABLES:
        if _PYTABLES_HIDDEN.search(name):
            return "PyTables needs its indexes exact"
        if "value_type" in own or ("pandas_type" in groups and not _PANDAS_VALUES.fullmatch(last)):
            return "pandas needs its labels and dates exact"
        if dataset.get_type().get_class() == h5t.BITFIELD:
            return "PyTables keeps booleans this way"
    if program and program.name == "MATLAB":
        numeric = objects.read_text(dataset, "MATLAB_class") in _MATLAB_CLASSES.values()
        in_object = name.startswith("#") and "#subsystem#/MCOS" in attributes
        if in_object or not numeric or "MATLAB_empty" in own:
            return "MATLAB keeps text, objects, and empty or sparse arrays this way"
    return None


def marks_missing_data(dataset: Handle) -> bool:
    """Say whether a finite value stands for missing data.

    NaN does not count, as it sets no scale and has its own option.
    """
    return any(
        np.any(np.isfinite(value) & ((name != FILL) | (abs(value.astype(float)) >= _LEAST_MARKER)))
        for name, value in _numbers(dataset, _MARKERS).items()
    )


class Revision(NamedTuple):
    """What becomes of a dataset's attributes when its values are converted."""

    changes: Mapping[str, NDArray | None]  # new values by name; None leaves one out
    cautions: list[str]  # each goes on from "TENSOR: "


def revise(dataset: Handle, old: Entry[Header], new: Entry[Header]) -> Revision:
    """Cast markers and ranges as the values are cast, or drop them if they would be wrong."""
    source, target = old.values.dtype, new.values.dtype
    holds_numbers = target.in_numpy and not new.parameters
    # The same type means --fake, and integers that become floats may have been scaled.
    is_cast = target is not source and (source.is_float or not target.is_float)
    changes: dict[str, NDArray | None] = {}
    lost, inexact = [], []
    for name, value in _numbers(dataset, (*_MARKERS, *_RANGES)).items():
        if holds_numbers and not old.quantized and (is_cast or name in _MARKERS):
            changes[name], close = _cast(value, target)
            if name in _MARKERS and not close:
                inexact.append(name)
        else:
            changes[name] = None
            if name != FILL or value.any():
                lost.append(name)
    cautions = []
    if lost:
        cautions.append(f"{', '.join(lost)} would be wrong for the new values, and is left out")
    if inexact:
        cautions.append(f"{target} cannot hold {', '.join(inexact)}, so gaps may pass for data")
    # Without _FillValue, NetCDF readers look for a marker that depends on the type.
    by_type = objects.has(dataset, "_Netcdf4Coordinates") and "_FillValue" not in changes
    if by_type and source.is_integer and target is not source:
        cautions.append(f"NetCDF marks gaps in {target} otherwise, so they may pass for data")
    if objects.read_text(dataset, "MATLAB_class") in _MATLAB_CLASSES.values():
        stored = _MATLAB_CLASSES.get(target.storage.name)
        changes["MATLAB_class"] = np.array(stored.encode()) if stored else None
    if new.values.stored_shape != dataset.shape and objects.has(dataset, "DIMENSION_LIST"):
        cautions.append(f"{target} is stored as flat bytes, which the dimensions do not describe")
    return Revision(changes, cautions)


def unreadable(program: Program, results: Collection[Entry[Header]]) -> list[str]:
    """Warn of the converted tensors that this program would not read as they are meant."""
    warnings = []
    if codes := [entry.name for entry in results if entry.quantized]:
        warnings.append(
            f"this is a {program.name} file, and {program.name} reads the codes of {listed(codes)} "
            "without scaling them, if at all: for a file that it is to read, use --fake"
        )
    plain = [entry for entry in results if not entry.quantized]
    if types := sorted({entry.values.dtype.name for entry in plain}.difference(program.types)):
        warnings.append(
            f"this is a {program.name} file, and {program.name} cannot read {', '.join(types)}: "
            "for a file that it is to read, choose another --dtype"
        )
    return warnings


def fill_value(dataset: Handle) -> NDArray | None:
    """Return the value of the places that were never written, if the file's author chose one."""
    storage = dataset.get_create_plist()
    is_chosen = storage.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    if not is_chosen or dataset.dtype.name not in TYPES:
        return None
    value = np.zeros(1, dataset.dtype.name)
    storage.get_fill_value(value)
    return value


def _numbers(dataset: Handle, names: Collection[str]) -> dict[str, NDArray]:
    """Return those of the named attributes that the dataset has, and that are numbers."""
    values = {
        name: fill_value(dataset) if name == FILL else objects.read_attribute(dataset, name)
        for name in names
    }
    return {n: v for n, v in values.items() if v is not None and v.dtype.name in TYPES}


def _cast(value: NDArray, target: DType) -> tuple[NDArray, bool]:
    """Return what `qtool cast` makes of `value`, and whether that is still much the same number."""
    source, result = TYPES[value.dtype.name], np.empty(value.size, target.storage)
    data = value.astype(source.storage).reshape(-1)
    tally = Cast(source, target).reference(Chunk(0, data.size, data, result))
    close = not tally.saturated if target.is_float else np.array_equal(result, data)
    return result.reshape(value.shape), close
