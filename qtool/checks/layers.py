"""`trace --expect`: holds each layer against a chip's dump of it.

A layer runs on the chip's own dumped inputs, so a fault shows in one layer and not in all that
follow. The model runs a layer at a time, and large tensors wait in spool files.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import finalize

import numpy as np

from qtool.arrays import Memory, Reader, position
from qtool.checks.causes import diagnose
from qtool.checks.difference import Difference
from qtool.checks.layer_dumps import Dump, Dumps
from qtool.checks.layer_subjects import subject_of
from qtool.checks.spans import read_span
from qtool.checks.subject import STEP
from qtool.errors import InputError
from qtool.graph.inputs import ModelInput
from qtool.graph.model import Graph, Layer, Value
from qtool.graph.operators import choose, prepare, rule_of
from qtool.graph.step import Step
from qtool.graph.trace import traced_shape
from qtool.ops.runtimes import RUNTIMES, Runtime
from qtool.run.files import Files
from qtool.run.stream import Stream, cut
from qtool.storage.disk import Region, Spool
from qtool.types.dtype import NDArray

Report = dict[str, Any]
IN_MEMORY = 1 << 22  # bytes of a layer's output, for all examples


@dataclass(frozen=True, eq=False)
class Known:
    """A tensor's values for all examples, from an input, a dump or an earlier layer."""

    read: Callable[[range], NDArray]
    undumped: frozenset[str] = frozenset()  # the layers that made it since the last dumps
    restored: Known | None = None  # its values if a dump was only stored in another form


class _LayerResult(NamedTuple):
    step: Step
    inputs: Mapping[Value, Known]
    values: Reader


class LayerCheck:
    """Compares layers with their dumps. It refuses what it cannot check, before any work."""

    def __init__(
        self, files: Files, spec: str, model: Graph, feeds: Sequence[ModelInput], runtime: Runtime
    ) -> None:
        self.spec, self.feeds, self.runtime = spec, feeds, runtime
        self.examples = max((feed.examples for feed in feeds), default=1)
        self.spool_folder = files.options.spool_folder
        dumps = Dumps(files, spec, model, self.examples)
        self.dumps, self.unmatched = dumps.found, dumps.unmatched
        self.layers: list[Layer] = []  # those that are dumped, or lead to a dump
        self.lacking: dict[Layer, str] = {}
        self._last_reader: dict[Value, Layer] = {}
        for layer in reversed(model.layers):
            if any(v in self.dumps or v in self._last_reader for v in layer.outputs):
                self.layers.insert(0, layer)
                self._plan(layer)
        if all(layer in self.lacking for layer in self.layers):
            reasons = "; ".join(self.lacking.values()) or "no layer makes the model's output"
            raise InputError(f"no dump of {spec} can be checked: {reasons}")

    def run(self, stream: Stream) -> Report:
        runtimes = [row for row in RUNTIMES.values() if row.layers]
        fed = {feed.value: self._fed(feed) for feed in self.feeds}
        known = {runtime.name: dict(fed) for runtime in runtimes}
        rows = []
        for layer in self.layers:
            results = self._under_each(stream, layer, runtimes, known)
            dumps = {v: self.dumps[v] for v in layer.outputs if v in self.dumps}
            restored = None
            if dumps and layer in self.lacking:
                rows.append(_row(layer, *dumps.values()) | {"passed_over": self.lacking[layer]})
            elif dumps:
                row, restored = self._check(stream, layer, dumps[layer.output], results)
                rows.append(row)
            elif (own := results.get(self.runtime.name)) and (inputs := _restored(own)):
                restored = self._compute(stream, own.step, inputs).values
            self._pass_on(layer, results, restored, known)
        return self._report(rows, runtimes)

    def _plan(self, layer: Layer) -> None:
        try:
            reads = prepare(layer, self.runtime).reads
        except InputError as error:
            self.lacking[layer] = str(error).removeprefix(f"{layer.name}: ")
            if any(v in self._last_reader and not self._usable(v) for v in layer.outputs):
                raise InputError(f"{error}. Dump its whole output, and it is passed over") from None
        else:
            for value in reads:
                self._last_reader.setdefault(value, layer)

    def _usable(self, value: Value) -> bool:
        dump = self.dumps.get(value)
        return dump is not None and not _problem(dump, value.size * self.examples)

    def _fed(self, feed: ModelInput) -> Known:
        return Known(lambda part: feed.read(part if feed.examples > 1 else range(1)))

    def _known(
        self,
        value: Value,
        values: Reader,
        undumped: frozenset[str] = frozenset(),
        restored: Known | None = None,
    ) -> Known:
        def read(part: range) -> NDArray:
            found = read_span(values, range(part.start * value.size, part.stop * value.size))
            with np.errstate(all="ignore"):
                return found.astype(value.dtype.storage).reshape(len(part), *value.shape)

        return Known(read, undumped, restored)

    def _under_each(
        self,
        stream: Stream,
        layer: Layer,
        runtimes: list[Runtime],
        known: Mapping[str, Mapping[Value, Known]],
    ) -> dict[str, _LayerResult]:
        """The layer under each runtime that has it. Equal rules on equal inputs run once."""
        results: dict[str, _LayerResult] = {}
        done: dict[object, _LayerResult] = {}
        for runtime in runtimes if layer not in self.lacking else ():
            own = known[runtime.name]
            try:
                key = choose(layer, runtime), *(own.get(v) for v in layer.inputs.values())
                step = done[key].step if key in done else prepare(layer, runtime)
            except InputError:
                continue
            missing = [v for v in step.reads if v.data is None and v not in own]
            if missing and runtime is self.runtime:
                raise InputError(f"{layer.name} reads {missing[0].name!r}, which nothing makes")
            if not missing:
                inputs = {value: own[value] for value in step.reads if value.data is None}
                done[key] = done.get(key) or self._compute(stream, step, inputs)
                results[runtime.name] = done[key]
        return results

    def _compute(self, stream: Stream, step: Step, inputs: Mapping[Value, Known]) -> _LayerResult:
        output = step.layer.output
        shape, nbytes = traced_shape(output, self.examples), output.dtype.nbytes(output.size)
        values: Memory | Region
        if nbytes * self.examples <= IN_MEMORY:
            values = Memory(output.dtype, shape)
        else:
            spool = Spool(self.spool_folder, self.spec)
            values = Region(output.dtype, shape, *spool.reserve(nbytes * self.examples))
            finalize(values, spool.close)
        stream = Stream(stream.device, stream.threads)  # whose kernels go when it does

        def work(part: range) -> None:
            arrays = {value: known.read(part) for value, known in inputs.items()}
            found = step.run(stream, arrays)[output]
            whole = np.broadcast_to(found, (len(part), *output.shape))
            values.write(part.start * output.size, whole.ravel())

        largest = max(value.size for value in (output, *inputs))
        stream.each(cut(range(self.examples), max(1, stream.chunk_values // largest)), work)
        return _LayerResult(step, inputs, values)

    def _check(
        self, stream: Stream, layer: Layer, dump: Dump, results: Mapping[str, _LayerResult]
    ) -> tuple[Report, Reader | None]:
        """The layer's row, and its right output if the dump was only stored wrongly."""
        own = results[self.runtime.name]
        if problem := _problem(dump, own.values.size):
            return _row(layer, dump) | {"equal": False, "problem": problem}, None
        row, restored = self._compare(stream, layer, dump, results)
        if inputs := _restored(own):
            # Only the dump of its input may have had that form, and not what the chip read.
            steps = {id(found.step): found.step for found in results.values()}
            again = {key: self._compute(stream, step, inputs) for key, step in steps.items()}
            others = {name: again[id(found.step)] for name, found in results.items()}
            second = self._compare(stream, layer, dump, others)
            if row["reproduced_by"]:  # a layer that only moves values passes their form on
                return row, second[1]
            if _explained(second[0]) >= _explained(row):
                return second
        return row, restored

    def _compare(
        self, stream: Stream, layer: Layer, dump: Dump, results: Mapping[str, _LayerResult]
    ) -> tuple[Report, Reader | None]:
        own = results[self.runtime.name]
        distinct = {found.values for found in results.values()}
        differences = {values: _difference(values, dump.values) for values in distinct}
        difference = differences[own.values]
        exact = [name for name, found in results.items() if not differences[found.values].differing]
        row = _row(layer, dump) | {
            "equal": not difference.differing,
            "differing": difference.differing,
            "max_difference": difference.largest,
            "first": [
                {"index": position(index, own.values.shape), "result": result, "expected": found}
                for index, result, found in difference.first
            ],
            "reproduced_by": exact,
            "undumped": sorted(_undumped(own)),
        }
        if exact:
            return row, None
        subject = subject_of(
            Stream(stream.device, 1),
            own.step,
            rule_of(layer, self.runtime),
            lambda part: {value: known.read(part) for value, known in own.inputs.items()},
            own.values,
        )
        diagnosis = diagnose(subject, dump.values)
        return row | diagnosis.report, own.values if diagnosis.only_stored else None

    def _pass_on(
        self,
        layer: Layer,
        results: Mapping[str, _LayerResult],
        restored: Reader | None,
        known: Mapping[str, dict[Value, Known]],
    ) -> None:
        """Later layers read the dump, or else each runtime's own result."""
        for value in layer.outputs:
            other = self._known(value, restored) if restored else None
            if self._usable(value):
                dumped = self._known(value, self.dumps[value].values, restored=other)
                made = dict.fromkeys(known, dumped)
            else:
                shared = {
                    r.values: self._known(value, r.values, _undumped(r) | {layer.name}, other)
                    for r in results.values()
                }
                made = {name: shared[result.values] for name, result in results.items()}
            for name, found in made.items():
                known[name][value] = found
        for own in known.values():
            for value in [v for v in own if self._last_reader.get(v, layer) is layer]:
                del own[value]

    def _report(self, rows: list[Report], runtimes: list[Runtime]) -> Report:
        checked = [row for row in rows if not row["passed_over"]]
        differing = [row for row in checked if not row["equal"]]
        return {
            "file": self.spec,
            "equal": not differing and not self.unmatched,
            "values": sum(row["values"] for row in checked),
            "differing": sum(row["differing"] or 0 for row in checked),
            "first_differing": differing[0]["name"] if differing else None,
            "reproduced_by": [
                runtime.name
                for runtime in runtimes
                if all(runtime.name in row["reproduced_by"] for row in checked)
            ],
            "causes": [
                cause | {"text": f"{row['name']}: {cause['text']}"}
                for row in differing
                for cause in row["causes"]
            ],
            "layers": rows,
            "unmatched": self.unmatched,
        }


def _row(layer: Layer, dump: Dump, *others: Dump) -> Report:
    return {
        "name": layer.name,
        "dump": dump.label,
        "values": dump.values.size,
        "equal": None,
        "differing": None,
        "problem": None,
        "passed_over": None,
        "reproduced_by": [],
        "causes": [],
    }


def _problem(dump: Dump, size: int) -> str | None:
    """A dump may have any shape and type, since its values are taken in order."""
    if dump.values.size == size:
        return None
    return dump.wrong_size or f"it has {dump.values.size:,} values, and the layer {size:,}"


def _difference(result: Reader, dump: Reader) -> Difference:
    difference = Difference()
    for part in cut(range(result.size), 4 * STEP):
        difference.add(part.start, read_span(result, part), read_span(dump, part))
    return difference


def _restored(result: _LayerResult) -> dict[Value, Known]:
    """The layer's inputs with wrongly stored dumps put right; empty if there were none."""
    inputs = {value: known.restored or known for value, known in result.inputs.items()}
    return inputs if inputs != result.inputs else {}


def _undumped(result: _LayerResult) -> frozenset[str]:
    return frozenset().union(*(known.undumped for known in result.inputs.values()))


def _explained(row: Report) -> tuple[bool, bool, int]:
    return (
        bool(row["reproduced_by"]),
        bool(row["causes"]),
        0 if row["causes"] else -row["differing"],
    )
