"""The record that says what a stored array means, the same in every format.

    {"qtool": 1, "dtype": "int4", "shape": [64, 96], "block_size": 32, "block_axis": 1,
     "parameters": {"scale": "bfloat16", "offset": "int8"}}

`parameters` gives the type of each array that is stored beside the values. A container keeps those
of the tensor NAME as NAME.scale and so on, and its record as NAME.qtool.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeVar

from qtool.arrays import NO_PARAMETERS, Entry, Header, Memory, Reader
from qtool.errors import InputError
from qtool.formats import limits
from qtool.types.dtype import DType, NDArray, Shape
from qtool.types.grid import Granularity
from qtool.types.table import FLOAT32, SCALE_TYPES, TYPES, offset_dtype

VERSION = 1
KEY = "qtool"
SUFFIX = f".{KEY}"
_MARKER = re.compile(rf'\s*\{{\s*"{KEY}"\s*:')

Part = TypeVar("Part", bound=Header)
Made = TypeVar("Made", bound=Header)


def bits_of(dtype: DType) -> DType:
    """Return the type as NumPy stores it: itself, or unsigned bits."""
    return TYPES[dtype.storage.name] if not dtype.in_numpy else dtype


def describe(entry: Entry[Header], native: bool) -> str | None:
    """Return the record, or None if the array says it all.

    `native`: whether the format has its type.
    """
    if native and not entry.parameters:
        return None
    roles = tuple([(role, part.dtype.name) for role, part in entry.parameters.items()])
    return _text(entry.values.dtype, entry.values.shape, entry.granularity, roles)


@lru_cache(maxsize=1024)  # a model's many tensors have few shapes
def _text(
    dtype: DType, shape: Shape, granularity: Granularity, roles: tuple[tuple[str, str], ...]
) -> str:
    fields = {KEY: VERSION, "dtype": dtype.name, "shape": shape}
    if roles:
        fields |= {key: value for key, value in granularity._asdict().items() if value is not None}
        fields["parameters"] = dict(roles)
    return json.dumps(fields, default=int)  # a caller's axis may be a NumPy integer


def is_record(text: object) -> bool:
    """Say whether this text carries qtool's marker. Any other text is the user's."""
    return isinstance(text, str) and _MARKER.match(text) is not None


def parts(entry: Entry[Part]) -> dict[str, Part]:
    """Return an entry's arrays by their names in a container."""
    named = {entry.name: entry.values}
    for role, part in entry.parameters.items():
        named[f"{entry.name}.{role}"] = part
    return named


def rebuilt(entry: Entry[Part], make: Callable[[str, Part], Made]) -> Entry[Made]:
    """Return the entry with `make(name in a container, array)` in place of each array, in order."""
    name, values = entry.name, make(entry.name, entry.values)
    made = {role: make(f"{name}.{role}", part) for role, part in entry.parameters.items()}
    return Entry(name, values, entry.granularity, made or NO_PARAMETERS)


def check_names(names: Iterable[str], target: str, any_bytes: bool = False) -> None:
    """Refuse names that repeat, are too many to read back, or (unless `any_bytes`) are no text."""
    seen = set()
    for name in names:
        if name in seen:
            raise InputError(
                f"{target}: two things would be named {name!r}, as parameters are stored beside "
                "their tensor. Rename the one in the input, or leave that tensor out with --skip"
            )
        if not (name.isascii() or any_bytes or name.encode(errors="replace").decode() == name):
            raise InputError(f"{target}: the name {name!r} is not valid Unicode: rename it")
        seen.add(name)
    limits.at_most(len(seen), limits.TENSORS, "arrays", target)


def restore(
    name: str, text: str, stored: Reader, find: Callable[[str], Reader | None], where: str
) -> Entry[Reader]:
    """Check a record against what is stored. `find` gives each parameter's array, in order."""
    where = f"{where}: the parameter record"
    limits.at_most(len(text), limits.RECORD_BYTES, "bytes", where)
    fields = limits.json_object(text, where)
    version = fields[KEY]
    if type(version) is int and version > VERSION:
        raise InputError(
            f"{where} has format version {version}, and this qtool reads version {VERSION}: "
            "upgrade qtool"
        )
    shape = limits.checked_shape(fields.get("shape"), where)
    try:
        _expect(type(version) is int and version == VERSION, f"its version is {version!r:.40}")
        values = _typed(stored, fields.get("dtype"), shape, "the tensor")
        roles = fields.get("parameters", {})
        _expect(isinstance(roles, dict), "'parameters' is not an object")
        granularity = _granularity(fields, shape)
        allowed = _allowed(values, granularity)
        parameters = {}
        for role, type_name in roles.items():
            _expect(role in allowed, f"{values.dtype} has no parameter {role!r:.40}")
            array = find(role)
            if array is None:
                raise ValueError(f"the array of its {role} is missing")
            part = parameters[role] = _typed(array, type_name, array.shape, f"its {role}")
            types, shapes = allowed[role]
            _expect(part.dtype in types, f"its {role} cannot be {part.dtype}")
            _expect(part.shape in shapes, f"its {role} has the shape {part.shape}, not {shapes[0]}")
        _complete(values.dtype, parameters)
    except ValueError as error:
        raise InputError(f"{where} is damaged: {error}") from None
    return Entry(name, values, granularity, parameters)


def assemble(
    arrays: Mapping[str, Reader], records: Mapping[str, str], label: str
) -> dict[str, Entry[Reader]]:
    """Build a container's entries from its arrays, and from the records of some of them."""
    entries = {name: Entry(name, array) for name, array in arrays.items()}
    for name, text in records.items():
        if name not in arrays:
            raise InputError(f"{label} is damaged: it has a record for {name!r}, but no such array")

        def find(role: str, name: str = name) -> Reader | None:
            return None if f"{name}.{role}" in records else arrays.get(f"{name}.{role}")

        entries[name] = restore(name, text, arrays[name], find, f"{label}: {name!r}")
        for role in entries[name].parameters:
            if not isinstance(entries[name].parameters[role], _Zero):
                del entries[f"{name}.{role}"]
    return entries


class Retyped(Reader):
    """Stored bits, as the type that they stand for."""

    def __init__(self, dtype: DType, shape: Shape, stored: Reader) -> None:
        super().__init__(dtype, shape)
        self._stored = stored

    def read(self, start: int, count: int, buffer: NDArray) -> NDArray:
        return self._stored.read(self.dtype.length(start), self.dtype.length(count), buffer)


class _Zero(Memory):
    """The offset of integer codes that store none."""


def _expect(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _typed(stored: Reader, type_name: object, shape: Shape, what: str) -> Reader:
    dtype = TYPES.get(type_name) if isinstance(type_name, str) else None
    if dtype is None:
        raise ValueError(f"{what} has the unknown type {type_name!r:.40}")
    expected = dtype.stored_shape(shape)
    if stored.dtype not in (dtype, bits_of(dtype)) or stored.shape != expected:
        raise ValueError(
            f"it describes {what} as {dtype} {shape}, and {stored.dtype} {stored.shape} is stored"
        )
    return stored if stored.dtype is dtype else Retyped(dtype, shape, stored)


def _granularity(fields: dict[str, Any], shape: Shape) -> Granularity:
    axis, size, along = (fields.get(key) for key in Granularity._fields)
    tile = tuple(size) if isinstance(size, list) and len(size) == 2 and None not in size else ()
    numbers = [n for n in (axis, along, *(tile or [size])) if n is not None]
    wrong = f"axis {axis!r:.20}, block size {size!r:.40} and block axis {along!r:.20} do not fit"
    _expect(all(type(n) is int and abs(n) <= limits.VALUES for n in numbers), wrong)
    try:
        return Granularity(axis, tile or size, along).resolve(shape)
    except InputError:
        raise ValueError(f"{wrong} the shape {shape}") from None


def _allowed(
    values: Header, granularity: Granularity
) -> dict[str, tuple[list[DType], list[Shape]]]:
    """Return the types and shapes that each parameter of these values may have."""
    dtype, scales = values.dtype, granularity.scale_shape(values.shape)
    if dtype.self_scaled:
        _expect(granularity.per_tensor, f"{dtype} is not {granularity}")
        return {}
    if dtype.block_size:
        _expect(granularity.block_size == dtype.block_size, f"{dtype} is not {granularity}")
    allowed: dict[str, tuple[list[DType], list[Shape]]] = {}
    if dtype.quantized:
        allowed["scale"] = ([dtype.scale_dtype] if dtype.scale_dtype else SCALE_TYPES, [scales])
    if dtype.quantized and dtype.is_integer:
        allowed["offset"] = ([offset_dtype(dtype)], [scales, ()])
    if dtype.has_global_scale:
        allowed["global_scale"] = ([FLOAT32], [()])
    if dtype.name == "int32":
        allowed["a_scale"] = (SCALE_TYPES, [()])
        allowed["b_scale"] = (SCALE_TYPES, [values.shape[-1:], ()])
    return allowed


def _complete(dtype: DType, parameters: dict[str, Reader]) -> None:
    if dtype.scale_dtype or "offset" in parameters:
        _expect("scale" in parameters, "it has no scale")
    _expect(not dtype.has_global_scale or "global_scale" in parameters, "it has no global_scale")
    _expect(("a_scale" in parameters) == ("b_scale" in parameters), "an operand has no scale")
    if dtype.is_integer and "scale" in parameters:
        parameters.setdefault("offset", _Zero.of(0, offset_dtype(dtype)))
