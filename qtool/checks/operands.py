"""A probe's accumulators as the product of two int8 matrices, for hardware that takes no others."""

from __future__ import annotations

import os

import numpy as np

from qtool.arrays import Entry, Memory, Reader
from qtool.errors import InputError
from qtool.formats import is_container
from qtool.ops.gemm import Stage
from qtool.plan.job import Job
from qtool.types.dtype import NDArray
from qtool.types.table import INT8, INT32

CODE = 127  # the largest magnitude in A and in B, so that both are of narrow range
LARGEST = 1 << 28  # values in either matrix


def operand_files(path: str, job: Job, probe: Reader) -> dict[str, list[Entry[Reader]]]:
    """Return the tensors `a`, `b` and `bias`, by the file that each goes to."""
    if path in ("", "-"):
        raise InputError("--operands needs the name of a file")
    stage = job.ops[0]
    assert isinstance(stage, Stage)
    a, b = _factors(probe.values().reshape(probe.shape[0], -1))
    arrays = {
        "a": Memory.of(a, INT8),
        "b": Memory.of(b, INT8),
        "bias": Memory.of(stage.bias, INT32),
    }
    entries = [Entry[Reader](name, array) for name, array in arrays.items()]
    if is_container(path, None):
        return {path: entries}
    stem, suffix = os.path.splitext(path)
    return {f"{stem}.{entry.name}{suffix}": [entry] for entry in entries}


def _factors(accumulators: NDArray) -> tuple[NDArray, NDArray]:
    """Return A [M, K] and B [K, N] whose product, without offsets, is `accumulators` [M, N].

    Each column has a stretch of K to itself, in which B is 1, 127, 127... There a row of A holds
    the accumulator's remainder by 127, and then its quotient, in parts of at most 127.
    """
    quotients, remainders = np.divmod(accumulators.astype(np.int64), CODE)
    lengths = 1 + -(-np.abs(quotients).max(axis=0) // CODE)
    depth = int(lengths.sum() + -lengths.sum() % 16)
    if depth * max(accumulators.shape) > LARGEST:
        raise InputError(
            f"--operands would need K = {depth:,} to reach these accumulators: probe fewer columns "
            "at a time"
        )
    a, b = np.zeros((len(accumulators), depth), np.int8), np.zeros((depth, len(lengths)), np.int8)
    for column, (stop, length) in enumerate(zip(np.cumsum(lengths), lengths, strict=True)):
        first, quotient = stop - length, quotients[:, column, None]
        parts = np.clip(np.abs(quotient) - CODE * np.arange(length - 1), 0, CODE)
        a[:, first], a[:, first + 1 : stop] = remainders[:, column], np.sign(quotient) * parts
        b[first, column], b[first + 1 : stop, column] = 1, CODE
    return a, b
