"""`qtool compare`."""

from __future__ import annotations

from typing import Any

from qtool.arrays import Entry, Reader, position
from qtool.checks.difference import Difference, fetch_values
from qtool.errors import about
from qtool.formats.base import Input
from qtool.plan.dequantize import DequantizePlanner
from qtool.plan.options import DequantizeOptions
from qtool.report.run import badness
from qtool.run.dequantize import dequantized
from qtool.run.stream import Stream, cut
from qtool.types.dtype import NDArray


def compare(
    a: Input, b: Input, stream: Stream, atol: float | None, min_sqnr: float | None
) -> dict[str, Any]:
    """Tensors pair up by name, except that a lone one meets the other file's only one."""
    left, right = (
        dict(s.entries) | {k: s.entries[v] for k, v in s.aliases.items()} for s in (a, b)
    )
    if len(left) == len(right) == 1 and not (a.container and b.container):
        name = next(iter(left if a.container else right))
        left, right = ({name: next(iter(side.values()))} for side in (left, right))
    tensors = []
    for name in left | right:
        if name in left and name in right:
            with about(f"tensor {name!r}"):
                found = _compare(left[name], right[name], stream, atol, min_sqnr)
        else:
            found = {"equal": False, "problem": f"only in {(a if name in left else b).label}"}
        tensors.append({"name": name, **found})
    tensors.sort(key=lambda tensor: (tensor["equal"], not tensor["problem"], badness(tensor)))
    return {"op": "compare", "equal": all(t["equal"] for t in tensors), "tensors": tensors}


def _compare(
    a: Entry[Reader], b: Entry[Reader], stream: Stream, atol: float | None, min_sqnr: float | None
) -> dict[str, Any]:
    shape = a.values.shape
    found = {"shape": list(shape), "types": [a.values.dtype.name, b.values.dtype.name]}
    if shape != b.values.shape:
        return found | {
            "equal": False,
            "problem": f"shapes {list(shape)} and {list(b.values.shape)}",
        }
    x, y, problem = a.values, b.values, None
    swapped = bool(a.parameters) and y.dtype.is_wide_float  # the float tensor is the signal
    if swapped:
        x, y = y, _dequantized(a, stream)
    elif b.parameters and x.dtype.is_wide_float:
        y = _dequantized(b, stream)
    elif a.parameters and b.parameters:
        problem = _parameter_problem(a, b, stream)
    difference = _difference(x, y, stream, Difference(tolerance=atol or 0.0, measure=True))
    sqnr, first = difference.sqnr_db, difference.first
    loud = min_sqnr is not None and sqnr is not None and not sqnr >= min_sqnr
    # With only --min-sqnr, differing values are expected.
    apart = difference.differing and (atol is not None or min_sqnr is None)
    return found | {
        "equal": not (problem or loud or apart),
        "problem": problem,
        "differing": difference.differing,
        "first_index": position(first[0][0], shape) if first else None,
        "first_values": list(first[0][1:])[:: -1 if swapped else 1] if first else None,
        "max_difference": difference.largest,
        "sqnr_db": sqnr,
    }


def _dequantized(entry: Entry[Reader], stream: Stream) -> Reader:
    return dequantized(stream, DequantizePlanner(DequantizeOptions()).plan(entry))


def _difference(a: Reader, b: Reader, stream: Stream, difference: Difference) -> Difference:
    """A 0-d `b` stands for every value."""

    def visit(run: range) -> None:
        left = fetch_values(stream, a, run.start, len(run), "a")
        right: NDArray = (
            b.values().repeat(len(run))
            if b.size != a.size
            else fetch_values(stream, b, run.start, len(run), "b")
        )
        difference.add(run.start, left, right)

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
                return f"the {name} differs" + f" in {count:,} places" * (pair[0].size > 1)
    return None
