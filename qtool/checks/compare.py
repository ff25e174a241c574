"""`qtool compare`: pairs the tensors of two files, and measures how each pair differs."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from qtool.arrays import Entry, Header, Reader, Shifted, position
from qtool.checks.difference import Difference
from qtool.checks.dump import open_dump
from qtool.checks.spans import read_span
from qtool.errors import InputError, about
from qtool.formats.base import Input, Opaque
from qtool.formats.table import RAW
from qtool.plan.dequantize import DequantizePlanner
from qtool.plan.options import DequantizeOptions
from qtool.report.model import model_facts
from qtool.report.run import badness
from qtool.run.dequantize import dequantized
from qtool.run.files import Files
from qtool.run.stream import Stream, cut
from qtool.storage.sink import is_stream
from qtool.types.dtype import DType
from qtool.types.table import FLOAT32


class Limits(NamedTuple):
    """How far two tensors may be apart. Without either limit, they must be equal."""

    atol: float | None = None
    min_sqnr: float | None = None

    @property
    def given(self) -> bool:
        return self.atol is not None or self.min_sqnr is not None


class Pair(NamedTuple):
    a: Input
    b: Input
    wrong_size: str | None  # what is wrong with the size of a raw file among them


def compare(pair: Pair, stream: Stream, limits: Limits) -> dict[str, Any]:
    """Tensors pair up by name, except that a lone one meets the other file's only one."""
    a, b = pair.a, pair.b
    for side in (a, b):
        side.spool()
    left, right = (s.entries | {k: s.entries[v] for k, v in s.aliases.items()} for s in (a, b))
    if len(left) == len(right) == 1 and not (a.container and b.container):
        name = next(iter(left if a.container else right))
        left, right = ({name: next(iter(side.values()))} for side in (left, right))
    if a.suffix == b.suffix == ".gguf":
        right |= {name: _shaped_as(left[name], right[name]) for name in left if name in right}
    in_a, in_b = {*left, *a.others}, {*right, *b.others}
    tensors = []
    for name in _in_file_order(in_a | in_b, a, b):
        if name in left and name in right:
            with about(f"tensor {name!r}"):
                found = _compare(left[name], right[name], pair, stream, limits)
        else:
            if name in a.others and name in b.others:
                problem = _opaque_problem(a.opaque(name), b.opaque(name))
            elif name in in_a and name in in_b:
                problem = " and ".join(side.others.get(name, "real numbers") for side in (a, b))
            else:
                problem = f"only in {(a if name in in_a else b).label}"
            found = {"equal": not problem, "problem": problem}
        tensors.append({"name": name, **found})
    a.finish()
    b.finish()
    failed = [tensor["name"] for tensor in tensors if not tensor["equal"]]
    shared = in_a & in_b  # a dump often has only some of the layers
    tensors.sort(key=lambda tensor: (tensor["equal"], not tensor["problem"], badness(tensor)))
    return {
        "op": "compare",
        "equal": not failed,
        **limits._asdict(),
        "first_differing": min(failed, key=lambda name: name not in shared, default=None),
        "tensors": tensors,
        **model_facts("compare", tensors),
    }


def open_pair(files: Files, specs: list[str], limits: Limits) -> Pair:
    """Open both files. A type or shape that one lacks is taken from the other."""
    dtype, shape = files.options.dtype, files.options.shape
    opened, errors, problem = {}, {}, None
    for side, spec in enumerate(specs):
        try:
            opened[side] = files.open_as(spec, dtype, shape)
        except InputError as error:
            errors[side] = error
    described = [side for side, source in opened.items() if source.suffix not in RAW.suffixes]
    described = [side for side in described if not opened[side].untyped] or described[:1]
    if len(described) == 1 and (dtype is None or shape is None):
        entries, side = list(opened[described[0]].entries.values()), 1 - described[0]
        if len(entries) == 1 and not is_stream(specs[side]):  # a pipe opens only once
            values = entries[0].values
            like = Header(dtype or values.dtype, values.shape if shape is None else shape)
            decimal = side in opened and opened[side].untyped and not opened[side].container
            if limits.given and decimal and not dtype and _is_narrow_float(values.dtype):
                like.dtype = FLOAT32  # rounding the text would hide the error that is measured
            with suppress(InputError):
                opened[side], problem = open_dump(files, specs[side], like)
    for side in (0, 1):
        if side not in opened:
            raise errors[side]
    return Pair(opened[0], opened[1], problem)


def _is_narrow_float(dtype: DType) -> bool:
    return dtype.self_scaled or (dtype.is_float and dtype.bits < 32)


def _in_file_order(names: set[str], a: Input, b: Input) -> list[str]:
    """Sort names as they were saved. If no file kept that, layer2 comes before layer10."""
    saved = {name: i for i, name in enumerate(_saved_order(a) or _saved_order(b))}

    def place(name: str) -> tuple[int, str, str]:
        return saved.get(name, len(saved)), re.sub(r"\d+", lambda n: n[0].zfill(20), name), name

    return sorted(names, key=place)


def _saved_order(source: Input) -> list[str]:
    """Return the names in the order of saving; none if the writer sorted them.

    HDF5 sorts them, and safetensors does within each type.
    """
    groups = defaultdict(list)
    for name, entry in source.entries.items():
        groups[source.suffix == ".safetensors" and entry.values.dtype].append(name)
    alphabetical = all(
        group in (sorted(group), sorted(group, key=lambda name: name.split("/")))
        for group in groups.values()
    )
    return [] if alphabetical or not source.suffix else list(source.entries)


def _shaped_as(a: Entry[Reader], b: Entry[Reader]) -> Entry[Reader]:
    """Give `b` the shape of `a`, if they differ only in the 1s that llama-quantize drops."""
    from qtool.models.targets.llama_cpp.model import trimmed

    shape, other = a.values.shape, b.values.shape
    same = shape != other and trimmed(shape) == trimmed(other)
    return Entry(b.name, Shifted(b.values, shape, 0)) if same else b


def _opaque_problem(a: Opaque, b: Opaque) -> str | None:
    if a.description != b.description:
        return f"{a.description} and {b.description}"
    digests = hashlib.sha256(), hashlib.sha256()  # the two may come in pieces of different sizes
    for digest, data in zip(digests, (a, b), strict=True):
        for piece in data.pieces:
            digest.update(piece)
    same = digests[0].digest() == digests[1].digest()
    return None if same else f"the bytes differ ({a.description})"


def _compare(
    a: Entry[Reader], b: Entry[Reader], pair: Pair, stream: Stream, limits: Limits
) -> dict[str, Any]:
    x, y, shape = a.values, b.values, a.values.shape
    atol, min_sqnr = limits
    found: dict[str, Any] = {"shape": list(shape), "types": [x.dtype.name, y.dtype.name]}
    problem = misfit = pair.wrong_size or (
        f"shapes {list(shape)} and {list(y.shape)}" if shape != y.shape else None
    )
    if x.size != y.size:
        return found | {"equal": False, "problem": problem}

    def measured(real: bool) -> tuple[Difference, bool]:
        """Return the difference of the real values or of the codes, and whether B is the signal."""
        sides = [_dequantized(s, stream) if real and s.quantized else s.values for s in (a, b)]
        swapped = real and a.quantized and not b.quantized
        signal, other = reversed(sides) if swapped else sides
        difference = Difference(tolerance=atol or 0.0, measure=True)
        return _difference(signal, other, stream, difference), swapped

    real = _by_real_values(a, b, limits)
    readings = [measured(real)]
    if a.parameters and b.parameters and not (real or misfit):
        problem = _parameter_problem(a, b, stream)
    if limits.given and ((a.parameters and pair.b.untyped) or (b.parameters and pair.a.untyped)):
        readings.append(measured(not real))  # text does not say whether its numbers are codes
    difference, swapped = min(readings, key=lambda reading: reading[0].largest)
    sqnr, first = difference.sqnr_db, difference.first
    noisy = min_sqnr is not None and sqnr is not None and not sqnr >= min_sqnr
    # With only --min-sqnr, differing values are expected.
    apart = difference.differing and (atol is not None or min_sqnr is None)
    if misfit:
        found["values_equal"] = not difference.differing
    return found | {
        "equal": not (problem or noisy or apart),
        "problem": problem,
        "differing": difference.differing,
        "first_index": position(first[0][0], shape) if first else None,
        "first_values": list(first[0][1:])[:: -1 if swapped else 1] if first else None,
        "max_difference": difference.largest,
        "sqnr_db": sqnr,
    }


def _by_real_values(a: Entry[Reader], b: Entry[Reader], limits: Limits) -> bool:
    """Decide whether two tensors are compared by the values that their codes stand for."""
    if a.values.dtype.self_scaled or b.values.dtype.self_scaled:
        return True  # such codes say nothing without their scales
    if a.quantized and b.quantized:
        return limits.given
    codes, plain = (a.values, b.values) if a.quantized else (b.values, a.values)
    return plain.dtype.is_float and plain.dtype is not codes.dtype


def _dequantized(entry: Entry[Reader], stream: Stream) -> Reader:
    return dequantized(stream, DequantizePlanner(DequantizeOptions()).plan(entry))


def _difference(a: Reader, b: Reader, stream: Stream, difference: Difference) -> Difference:
    """Add all values of both to `difference`. A 0-d `b` is compared with every value of `a`."""

    def visit(part: range) -> None:
        left = read_span(a, part, stream, "a")
        right = read_span(b, part if b.size == a.size else range(1), stream, "b")
        difference.add(part.start, left, np.broadcast_to(right, left.shape))

    stream.each(cut(range(a.size), stream.chunk_values), visit)
    return difference


def _parameter_problem(a: Entry[Reader], b: Entry[Reader], stream: Stream) -> str | None:
    if a.values.dtype is not b.values.dtype:
        return f"codes of {a.values.dtype} and of {b.values.dtype}"
    if a.granularity.grid(a.values.shape) != b.granularity.grid(b.values.shape):
        return f"scales {a.granularity} and {b.granularity}"
    for name in ("scale", "offset", "global_scale"):
        if name in a.parameters and name in b.parameters:
            pair = sorted((a.parameters[name], b.parameters[name]), key=lambda reader: -reader.size)
            count = _difference(pair[0], pair[1], stream, Difference()).differing
            if count:
                places = f" in {count:,} places" if pair[0].size > 1 else ""
                return f"the {name} differs{places}"
    return None
