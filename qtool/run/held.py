"""A tensor's codes and scales in memory, where its matrices are converted one by one."""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from qtool.arrays import Entry, Header, Memory, Reader, Writer, copy
from qtool.ops.base import Tally
from qtool.ops.factor import damped
from qtool.plan.codes import WIDEN, CalibratedJob, CodesJob
from qtool.plan.dequantize import DequantizeJob, DequantizePlanner
from qtool.plan.ggml import GgmlJob
from qtool.plan.options import DequantizeOptions
from qtool.plan.quantize import QuantizeJob
from qtool.run.dequantize import dequantized, run_dequantize
from qtool.run.fitting import run_quantize
from qtool.run.ggml import run_ggml
from qtool.run.stream import Stream
from qtool.types.dtype import DType
from qtool.types.table import FLOAT32, FLOAT64


class Codes(NamedTuple):
    """The codes and scales of a whole tensor or of one matrix, with the job that writes them."""

    job: CodesJob
    codes: Memory
    chosen: dict[str, Memory]

    def decoder(self, dtype: DType) -> DequantizeJob:
        parameters = {**self.job.given, **self.chosen}
        held = Entry[Reader](self.job.source.name, self.codes, self.job.granularity, parameters)
        return DequantizePlanner(DequantizeOptions(dtype=dtype)).plan(held)

    def fill(self, stream: Stream, warnings: list[str]) -> int:
        """Choose the scales and the nearest codes, and return how many of those are clamped."""
        job, codes, chosen = self
        own, out = stream.branch(), Entry[Writer](job.source.name, codes, parameters=chosen)
        if isinstance(job, GgmlJob):
            warnings += run_ggml(own, job, out)
        else:
            assert isinstance(job, QuantizeJob)
            warnings += run_quantize(own, job, out)
        stream.count(replace(own.tally, saturated=0))
        return own.tally.saturated


class HeldTensor:
    """A tensor's codes and scales, with the counts and the warnings of its finished matrices."""

    def __init__(self, stream: Stream, job: CalibratedJob) -> None:
        self.stream, self.job, whole = stream.branch(), job, job.whole
        self.stream.advance = lambda values: None
        self.tally = self.stream.tally
        self.codes = Memory(whole.result.values.dtype, whole.result.values.shape)
        self.chosen = {name: Memory(part.dtype, part.shape) for name, part in whole.chosen.items()}
        self.width = self.codes.shape[-1]
        self.height = self.codes.size // self.width // job.matrices
        self.warnings: list[str] = []
        self.whole, self._has_all_scales = Codes(whole, self.codes, self.chosen), False
        self._advance = stream.advance

    def share_of(self, job: CodesJob, number: int) -> Codes:
        """Return one matrix's share of the codes and scales. `job` is that for one matrix."""

        def share(whole: Memory, like: Header) -> Memory:
            start = number * like.size if like.shape else 0
            return Memory(whole.dtype, like.shape, whole.view(start, like.size))

        chosen = {name: share(self.chosen[name], like) for name, like in job.chosen.items()}
        return Codes(job, share(self.codes, job.source.values), chosen)

    def fill_once(self, stream: Stream, warnings: list[str]) -> int:
        """Give the whole tensor its scales and nearest codes, unless it has them already."""
        if self._has_all_scales:
            return 0
        self._has_all_scales, job = True, self.job.whole
        if self.job.method.choose_codes and job.importance:
            # Errors will move to the columns that count least, so none may count for nothing.
            raised = np.apply_along_axis(damped, -1, job.importance.values())
            job = replace(job, importance=Memory.of(raised, FLOAT32))
        return self.whole._replace(job=job).fill(stream, warnings)

    def save(self, file: IO[bytes]) -> None:
        """Write all that `load` needs."""
        notes = json.dumps({"tally": asdict(self.tally), "warnings": self.warnings})
        arrays = {name: part.data for name, part in self.chosen.items()}
        np.savez(file, allow_pickle=False, notes=notes, codes=self.codes.data, **arrays)

    def load(self, path: Path) -> None:
        with np.load(path) as saved:
            for name, part in {"codes": self.codes, **self.chosen}.items():
                part.data[:] = saved[name]
            notes = json.loads(saved["notes"].item())
        self.tally.add(Tally(**notes["tally"]))
        self.warnings = notes["warnings"]

    def write(self, out: Entry[Writer]) -> None:
        stream, target = self.stream.branch(), out.values
        stream.advance = self._advance
        for name, values in self.chosen.items():
            copy(values, out.parameters.get(name))
        if not self.job.fake:
            stream.map(self.codes, target)
        elif target.dtype is FLOAT64:
            restored = dequantized(stream, self.whole.decoder(FLOAT32))
            stream.map(stream.through(restored, FLOAT64, partial(stream.call, WIDEN)), target)
        else:
            self.warnings += run_dequantize(stream, self.whole.decoder(target.dtype), out)
        self.tally.add(Tally(seconds=stream.tally.seconds))  # what it saturated are no codes
