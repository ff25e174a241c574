"""`qtool inspect`."""

from __future__ import annotations

from typing import Any

import numpy as np

from qtool.arrays import Entry, Reader
from qtool.checks.spans import read_span
from qtool.formats.base import Input
from qtool.ops.base import count
from qtool.report.run import summarize
from qtool.run.stream import Stream, cut
from qtool.types.dtype import NDArray

BINS = 16


def inspect(source: Input, stream: Stream) -> dict[str, Any]:
    tensors = [_describe(entry, stream) for entry in source.entries.values()]
    if len(tensors) == 1 and tensors[0]["min"] is not None:
        values = next(iter(source.entries.values())).values
        tensors[0]["histogram"] = _histogram(values, tensors[0]["min"], tensors[0]["max"], stream)
    return {
        "op": "inspect",
        "file": source.label,
        "bytes": sum(tensor["bytes"] for tensor in tensors),
        "tensors": tensors,
        "keys": source.described_keys() if source.container else {},
        "model": source.described_model() if source.container else None,
        "links": dict(source.aliases),
        "others": dict(source.others),
        "quant_method": source.vendor.method if source.vendor else None,
        "unread": source.vendor.unread if source.vendor else None,
    }


def _describe(entry: Entry[Reader], stream: Stream) -> dict[str, Any]:
    """Describe a tensor. Its range is that of the finite stored values, so of the codes if any."""
    reader = entry.values
    ends: list[Any] = []
    counts = [(0, 0)]

    def visit(part: range) -> None:
        values = read_span(reader, part, stream)
        finite = _finite(values)
        if finite.size:
            ends.extend((finite.min().item(), finite.max().item()))
        if finite.size < values.size:
            counts.append((count(np.isnan(values)), count(np.isinf(values))))

    stream.each(cut(range(reader.size), stream.chunk_values), visit)
    nans, infinities = map(sum, zip(*counts, strict=True))
    return {
        "name": entry.name,
        "shape": list(reader.shape),
        "dtype": reader.dtype.name,
        "bytes": entry.nbytes,
        "scale": None,
        "offset": None,
        **{name: summarize(part) for name, part in entry.parameters.items()},
        **entry.granularity._asdict(),
        "min": min(ends, default=None),
        "max": max(ends, default=None),
        "nans": nans,
        "infinities": infinities,
    }


def _histogram(reader: Reader, low: float, high: float, stream: Stream) -> dict[str, Any]:
    """Count the values in bins that begin at their edges. Bins of integers are equally wide."""
    real = reader.dtype.widened.kind == "f"
    if real:
        shares = np.arange(BINS if low < high else 1) / BINS
        edges = (low * (1 - shares) + high * shares).tolist()  # high - low may overflow
    else:
        edges = list(range(int(low), int(high) + 1, (int(high) - int(low)) // BINS + 1))
    bounds = np.array(edges[1:], np.float64 if real else reader.dtype.widened)
    parts = []

    def visit(part: range) -> None:
        values = _finite(read_span(reader, part, stream))
        parts.append([values.size, *(count(values >= bound) for bound in bounds), 0])

    stream.each(cut(range(reader.size), stream.chunk_values), visit)
    return {"edges": edges, "counts": (-np.diff(np.sum(parts, axis=0))).tolist()}


def _finite(values: NDArray) -> NDArray:
    if values.dtype.kind != "f":
        return values.view(np.uint8) if values.dtype.kind == "b" else values
    values = values.astype(np.float32) if values.itemsize == 2 else values
    finite = np.isfinite(values)
    return values if finite.all() else values[finite]
