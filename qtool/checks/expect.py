"""`--expect`: holds a file against the result, and against each runtime's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from qtool.arrays import Entry, Header, Reader, Writer, position
from qtool.checks.difference import EXAMPLES, Difference
from qtool.checks.dump import open_dump
from qtool.checks.spans import read_span
from qtool.errors import DeviceError, InputError
from qtool.formats.base import listed
from qtool.ops.base import Chunk
from qtool.ops.gemm import Product
from qtool.ops.runtimes import RUNTIMES
from qtool.plan.gemm import GemmJob
from qtool.plan.job import Job, Planner
from qtool.plan.quantize import QuantizeJob
from qtool.report.words import SHOWN
from qtool.run.files import Files
from qtool.run.jobs import run_job
from qtool.run.stream import Stream
from qtool.storage.disk import Spool
from qtool.types.dtype import NDArray

PROBE = 1 << 18  # values; a larger input is taken for ordinary data


class _Comparing(Writer):
    def __init__(self, stream: Stream, result: Header, expected: Reader) -> None:
        super().__init__(result.dtype, result.shape)
        self.stream, self.expected = stream, expected
        self.difference = Difference(expected.shape[-1] if expected.shape else 1)

    def write(self, start: int, data: NDArray) -> None:
        count = self.count_in(start, data)
        expected = read_span(self.expected, range(start, start + count), self.stream, "expected")
        self.difference.add(start, self.dtype.decode(data, count), expected)


class Expectation:
    def __init__(self, files: Files, spec: str, jobs: list[Job]) -> None:
        self.spec, self.jobs, self.spool_folder = spec, jobs, files.options.spool_folder
        result = jobs[0].result.values
        self.expected: dict[str, Reader] = {}
        self.problems: list[str] = []
        self.named = len(jobs) > 1
        source, wrong_size = open_dump(files, spec, result)
        source.spool()
        self.named |= len(source.entries) > 1
        for job in jobs:
            name = job.result.name
            entry = (
                source.entries.get(name)
                if self.named
                else next(iter(source.entries.values()), None)
            )
            if entry is None:
                self.problems.append(f"it has no tensor {name!r}, only {listed(source.entries)}")
            else:
                self._accept(job, entry.values, source.untyped)
        if wrong_size:
            self.problems = [f"wrong shape or type: {wrong_size}"]

    def check(
        self, planners: Mapping[str, Planner], new_stream: Callable[[], Stream]
    ) -> dict[str, Any]:
        report: dict[str, Any] = {"file": self.spec, "named": self.named, "problems": self.problems}
        report["values"] = sum(job.result.values.size for job in self.jobs)
        if self.problems:
            report["values_equal"] = self._values_equal(new_stream())
            report |= {"equal": False, "differing": None, "reproduced_by": [], "causes": []}
            if report["values_equal"] is False:
                report |= self._diagnose(self._differences(self.jobs, new_stream()), new_stream())
            return report

        by_rule = {_rules(self.jobs): self._differences(self.jobs, new_stream())}
        own = by_rule[_rules(self.jobs)]
        rule_of, untried = {}, {}
        for runtime in RUNTIMES:
            jobs = self._jobs_under(runtime, planners)
            rule = _rules(jobs)
            try:
                if jobs and rule not in by_rule:
                    by_rule[rule] = self._differences(jobs, new_stream())
            except DeviceError as error:
                untried[runtime] = str(error)
            if rule in by_rule:
                rule_of[runtime] = rule
        counts = {name: sum(d.differing for d in by_rule[rule]) for name, rule in rule_of.items()}
        exact = [name for name, count in counts.items() if not count]
        fewest = min(counts.values(), default=0)
        differing = sum(difference.differing for difference in own)
        tails = [
            name for name in counts if counts[name] and _in_tails(name, by_rule[rule_of[name]])
        ]
        report |= self._diagnose(own, new_stream()) if differing else {"causes": []}
        if exact:  # a runtime's rule explains it, wherever the differences lie
            lesser = ("channels", "multiplier", "clamp", "stuck-bit")
            report["causes"] = [cause for cause in report["causes"] if cause["kind"] not in lesser]
            report["possible"] = []
        return report | {
            "equal": not differing,
            "differing": differing,
            "max_difference": max(difference.largest for difference in own),
            "first": self._examples(own),
            "reproduced_by": exact,
            "untried": untried,
            "ambiguous": len({rule_of[name] for name in exact}) > 1,
            "unconfirmed": bool(exact) and any(map(_is_ordinary, self.jobs)),
            "nearest": [name for name, count in counts.items() if count == fewest],
            "nearest_differing": fewest,
            # A rule that fits everywhere explains it better, unless the user asked for this one.
            "tails_only": [n for n in tails if not exact or by_rule[rule_of[n]] is own],
        }

    def _diagnose(self, differences: list[Difference], stream: Stream) -> dict[str, Any]:
        """Return the causes in the first few tensors that differ, and the pattern of the first."""
        from qtool.checks.causes import diagnose
        from qtool.checks.job_subjects import subject_of

        reports, causes = [], []
        pairs = zip(self.jobs, differences, strict=True)
        for job in [job for job, difference in pairs if difference.differing][:SHOWN]:
            name = job.result.name
            with closing(Spool(self.spool_folder, self.spec)) as spool:
                reports.append(diagnose(subject_of(stream, job, spool), self.expected[name]).report)
            for cause in reports[-1]["causes"]:
                causes.append(cause | {"text": self._subject(name) + cause["text"]})
        return reports[0] | {"causes": causes}

    def _subject(self, name: str) -> str:
        """Return what a message starts with: the tensor's name, if there are several."""
        return f"{name!r}: " if self.named else ""

    def _accept(self, job: Job, found: Reader, untyped: bool) -> None:
        result, subject = job.result.values, self._subject(job.result.name)
        if found.dtype is not result.dtype and not untyped:
            self.problems.append(
                f"{subject}wrong type: it is {found.dtype}, and the result {result.dtype}"
            )
        if found.shape != result.shape:
            shapes = f"it is {list(found.shape)}, and the result {list(result.shape)}"
            self.problems.append(f"{subject}wrong shape: {shapes}")
        self.expected[job.result.name] = found

    def _values_equal(self, stream: Stream) -> bool | None:
        """Tell whether a file of the wrong shape or type has the right values all the same."""
        sizes = {name: values.size for name, values in self.expected.items()}
        if sizes != {job.result.name: job.result.values.size for job in self.jobs}:
            return None
        return not any(found.differing for found in self._differences(self.jobs, stream))

    def _jobs_under(self, runtime: str, planners: Mapping[str, Planner]) -> list[Job]:
        """Plan the jobs under that runtime; none if it lacks this operation or type."""
        try:
            return [planners[j.source.name].matching(runtime).plan(j.source) for j in self.jobs]
        except InputError:
            return []

    def _differences(self, jobs: list[Job], stream: Stream) -> list[Difference]:
        writers = [
            _Comparing(stream, job.result.values, self.expected[job.result.name]) for job in jobs
        ]
        for job, writer in zip(jobs, writers, strict=True):
            run_job(stream, job, Entry(job.result.name, writer))
        return [writer.difference for writer in writers]

    def _examples(self, differences: list[Difference]) -> list[dict[str, Any]]:
        pairs = zip(self.jobs, differences, strict=True)
        first = [(job, example) for job, difference in pairs for example in difference.first]
        return [
            {
                "tensor": job.result.name,
                "index": position(index, job.result.values.shape),
                "input": _input(job, index),
                "result": result,
                "expected": expected,
            }
            for job, (index, result, expected) in first[:EXAMPLES]
        ]


def _rules(jobs: list[Job]) -> str:
    return repr([job.rule() for job in jobs])


def _is_ordinary(job: Job) -> bool:
    """Tell whether the input is ordinary data, though `vectors` could make a probe for this job.

    A probe is short, and rises along one axis until it starts again.
    """
    values = job.source.values
    if (
        not isinstance(job, GemmJob | QuantizeJob)
        or not job.rule()
        or job.chosen
        or not values.size
    ):
        return False
    if values.size > PROBE or not values.shape:
        return True
    array = values.values()
    rows = (np.moveaxis(array, axis, 0).reshape(n, -1)[:, 0] for axis, n in enumerate(array.shape))
    return not any(len(row) % 16 == 0 and (row[1:] < row[:-1]).sum() <= 1 for row in rows)


def _in_tails(runtime: str, differences: list[Difference]) -> bool:
    """Tell whether only the ends of rows are off, and by one step, as from a scalar path."""
    lanes = RUNTIMES[runtime].lanes
    return lanes is not None and all(
        d.largest <= 1 and d.first_column >= d.row_length // lanes * lanes for d in differences
    )


def _input(job: Job, index: int) -> Any:
    """Return the value that gave this result; for a product, the accumulator."""
    source, op = job.source.values, job.ops[0]
    if isinstance(job, GemmJob) and job.batches and isinstance(op, Product):
        row, column = divmod(index, op.columns)
        row, matrix = job.batches.operands_of(row)
        sums = np.empty(op.columns, np.int32)
        bare = replace(op, b=job.batches.b_matrix(matrix), stage=None)
        bare.reference(Chunk(0, sums.size, source.chunk(row * op.depth, op.depth), sums))
        return int(sums[column])
    return read_span(source, range(index, index + 1)).item()
