"""`verify` for a float `.tflite` or `.onnx` model and its quantized form."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from time import perf_counter
from typing import Any, cast

from qtool.api.outputs import Progress
from qtool.api.trace import Given, open_feeds
from qtool.errors import InputError, Notice, about, file_errors
from qtool.formats.extras import require_extra
from qtool.formats.graph_file import GraphInput
from qtool.graph.model import Graph
from qtool.graph.verify.pairs import OtherNetwork, Pair, Pairing
from qtool.graph.verify.reasons import explain
from qtool.graph.verify.runner import Runner
from qtool.graph.verify.trials import Trial, Trials, decibels
from qtool.report.plot import check_plot
from qtool.report.verify_graphs import plot_ranking
from qtool.run.files import FilePath, Files, read_options
from qtool.run.workers import usable_cpus
from qtool.storage.side_file import check_side_file, write_side_file

EXPLAINED, LEAST_SHARE = 3, 0.1  # the worst layer is explained, and the next ones if they matter
PASSES_TO_EXPLAIN = 3
UNEXPLAINED = 10  # times the sum of the layers' errors


def verify_graphs(
    original: FilePath,
    quantized: FilePath,
    inputs: Sequence[Given],
    plot: str | None,
    progress: Progress,
) -> dict[str, Any]:
    """Rank the quantized model's layers by their share of the output's error. Give the report."""
    started = perf_counter()
    with file_errors(), closing(Files(read_options())) as files, ExitStack() as stack:
        first, second = _runners(files, original, quantized)
        first, pairing = _paired(files, first, second, stack)
        graph = first.source.model
        feeds = open_feeds(files, Graph((), graph.inputs, graph.outputs), inputs)
        if plot:
            check_plot(plot)
            check_side_file(plot, "--plot", files.paths())
        pool = ThreadPoolExecutor(usable_cpus())
        stack.callback(pool.shutdown, cancel_futures=True)
        trials = Trials(first, pairing, feeds, pool)
        passes = 1 + len(pairing.pairs) + PASSES_TO_EXPLAIN * EXPLAINED
        with progress("verify", passes * trials.samples) as trials.advance:
            agreement = trials.agreement(second)
            layers, total = _ranked(trials)
        for source in files.inputs:
            source.finish()
    cautions = []
    if agreement.noise > UNEXPLAINED * total:
        cautions.append(
            f"one at a time, the layers make only {total / agreement.noise:.1%} of the output's "
            "error, so the two models may differ in more than their rounding"
        )
    report = {
        "op": "verify",
        "original": os.fspath(original),
        "converted": os.fspath(quantized),
        "runtime": first.name,
        "samples": trials.samples,
        "sqnr_db": decibels(agreement.noise),
        "top1_agreement": agreement.top1,
        "layers": layers,
        "passed": True,
        "failures": [],
        "warnings": cautions,
        "seconds": perf_counter() - started,
    }
    if plot:
        with file_errors():
            write_side_file(plot, plot_ranking(report, plot))
    for caution in cautions:
        warnings.warn(caution, Notice, stacklevel=3)
    return report


def _ranked(trials: Trials) -> tuple[list[dict[str, Any]], float]:
    """Return the layers' rows, worst first, and the sum of their errors."""
    alone = {pair: [Trial.as_quantized(pair)] for pair in trials.pairing.pairs}
    trials.measure(alone)
    noises = {pair: trial.noise for pair, (trial,) in alone.items()}
    order, total = sorted(noises, key=noises.__getitem__, reverse=True), sum(noises.values())
    worst = [
        pair
        for pair in order[:EXPLAINED]
        if noises[pair] and (pair is order[0] or noises[pair] >= LEAST_SHARE * total)
    ]
    reasons = explain(trials, {pair: noises[pair] for pair in worst}) if worst else {}

    def row(pair: Pair) -> dict[str, Any]:
        return {
            "name": pair.name,
            "node": pair.node.name if pair.node else next(iter(pair.outputs.values())).name,
            "sqnr_db": decibels(noises[pair]),
            "share": noises[pair] / total if total else 0.0,
            **reasons.get(pair, {"cause": None, "remedies": []}),
        }

    return list(map(row, order)), total


def _runners(files: Files, *paths: FilePath) -> tuple[Runner, Runner]:
    sources = [files.open(os.fspath(path)) for path in paths]
    for source in sources:
        if not isinstance(source, GraphInput) or source.suffix != sources[0].suffix:
            raise InputError(
                f"with --input, verify takes two .tflite or two .onnx models, and got "
                f"{' and '.join(each.label for each in sources)}"
            )
    first, second = (_runner(cast(GraphInput, source)) for source in sources)
    if _has_codes(first):
        raise InputError(f"{first.source.label} is quantized: name the float model first")
    if not _has_codes(second):
        raise InputError(
            f"{second.source.label} is a float model too: name the quantized one second"
        )
    return first, second


def _runner(source: GraphInput) -> Runner:
    with about(source.label):
        for node in source.model.nodes:
            if node.unreadable:
                raise InputError(
                    f"{node.label} has {node.unreadable}, which verify does not follow"
                )
        if source.suffix == ".tflite":
            require_extra("running it", "litert", "ai_edge_litert")
            from qtool.graph.verify.tflite_runner import TfliteRunner

            return TfliteRunner(source)
        require_extra("running it", "onnxruntime", "onnxruntime")
        from qtool.graph.verify.onnx_runner import OnnxRunner

        return OnnxRunner(source)


def _has_codes(runner: Runner) -> bool:
    used = (v for node in runner.source.model.nodes for v in (*node.inputs, *node.outputs) if v)
    return any(v.scales.size and v.type_name != "float32" for v in used)


def _paired(
    files: Files, first: Runner, second: Runner, stack: ExitStack
) -> tuple[Runner, Pairing]:
    """Pair the layers: as the float model has them, or else as a quantizer prepares them."""
    try:
        return first, Pairing(first.source.model, second.source.model)
    except OtherNetwork as error:
        path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "float.onnx")
        with suppress(InputError):
            if first.save_simplified(path):
                source = stack.enter_context(closing(Files(files.options))).open(path)
                source.label = first.source.label
                simplified = _runner(cast(GraphInput, source))
                return simplified, Pairing(simplified.source.model, second.source.model)
        raise InputError(
            f"{first.source.label} and {second.source.label} are not the same network: {error}. "
            "Give the float model that the quantized one was made from"
        ) from None
