"""Runs a model over text, and writes the statistics of its layers to a file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from qtool import formats
from qtool.arrays import Entry, Header
from qtool.errors import InputError
from qtool.formats import statistics_file as stored
from qtool.formats.base import Input, Output, Writers, listed
from qtool.formats.gguf import imatrix
from qtool.formats.statistics import Weight
from qtool.models.calibration import forecast
from qtool.models.calibration.model_run import Advance, ModelRun
from qtool.models.frameworks.gradients import Gradients, band_heights
from qtool.models.frameworks.layers import Layer
from qtool.models.frameworks.observe import Observer
from qtool.models.frameworks.runner import Runner
from qtool.models.frameworks.stored_names import Finder
from qtool.models.targets.llama_cpp.checkpoint_names import gguf_names
from qtool.types.dtype import NDArray

OWN_TEXT = "the model's own text"


class _Contents(NamedTuple):
    """What a file will hold, and how a layer's arrays for one expert get there."""

    entries: list[Entry[Header]]
    metadata: dict[str, Any]
    write: Callable[[Writers, Layer, int, dict[str, NDArray]], None]


def collect(
    run: ModelRun, output: str, diagonal: bool, dry_run: bool, on_every_rank: bool = False
) -> dict[str, Any]:
    """Write qtool's own file, or for a .gguf llama-imatrix's, and return the report."""
    target = Output(output, [], None, tuple(run.files.inputs))
    formats.check_output(target)
    runner, as_imatrix = Runner(run.path, run.text, run.dtype), output.endswith(".gguf")
    diagonal = diagonal or as_imatrix
    with_gradients = runner.predicts and not diagonal
    every = list(runner.layers.values())
    layers = [layer for layer in every if layer.is_multiplied or with_gradients]
    weights = list(_weights(run.source, layers))
    if not weights:
        raise InputError(f"{run.source.label} holds none of the matrices of {run.path}")
    inputs = {weight.input for weight in weights}
    layers = [layer for layer in layers if layer.name in inputs]
    dataset = ", ".join(os.path.basename(file.label) for file in run.text.files) or OWN_TEXT
    if as_imatrix:
        contents = _imatrix(run, runner, layers, weights, dataset)
    else:
        contents = _own_file(runner, layers, weights, dataset, diagonal)
    target = target._replace(entries=contents.entries, metadata=contents.metadata)
    target = formats.check_output(target)
    report = {
        "op": "observe",
        **forecast.forecast(runner, every, two_streams=False, products=not diagonal),
        "text": run.text.label,
        "inputs": len(layers),
        "weights": len(weights),
        "output": output,
        "bytes": formats.size_of(target, False),
        "diagonal": diagonal,
        "gradients": with_gradients,
        "warnings": runner.warnings,
    }
    run.tell(report)
    if dry_run:
        return report

    work = forecast.OBSERVING + (0 if run.text.files else forecast.WRITING)
    work += forecast.GRADIENTS if with_gradients else 0
    writes, idle = on_every_rank or runner.ranks.leads, []
    with (
        run.counting(output, work * runner.tokens) as advance,
        formats.create_output(target) if writes else nullcontext() as writers,
        runner.running(),
    ):
        for layer, expert, arrays in _observed(runner, with_gradients, diagonal, advance):
            if writers is not None and layer.name in inputs:
                contents.write(writers, layer, expert, arrays)
                if not arrays[stored.TOKENS]:
                    idle.append(layer.name)
        for opened in target.inputs:
            opened.finish()
    if idle:
        runner.warnings.append(
            f"{len(idle):,} inputs of experts saw no token, in {listed(dict.fromkeys(idle), 2)}: "
            "give more text, or more varied text"
        )
    return report


def _observed(
    runner: Runner, with_gradients: bool, diagonal: bool, advance: Advance
) -> Iterator[tuple[Layer, int, dict[str, NDArray]]]:
    if runner.windows:
        runner.make_batches(None)
    else:
        runner.make_batches(runner.write_text(lambda done: advance(forecast.WRITING * done)))
    gradients = Gradients(runner, list(runner.layers.values())) if with_gradients else None
    if gradients:
        gradients.collect(lambda done: advance(forecast.GRADIENTS * done))
    return Observer(runner, gradients, diagonal).statistics(advance)


def _weights(source: Input, layers: Sequence[Layer]) -> Iterator[Weight]:
    """Yield the tensors of the source that belong to these layers."""
    finder = Finder(layers)
    for entry in source.entries.values():
        if origin := finder.find(entry):
            is_one_of_several = len(entry.values.shape) == 2 and origin.layer.shape[0] > 1
            sample = tuple(stored.sample_of(entry.values, origin.transposed).tolist())
            expert = origin.expert if is_one_of_several else None
            yield Weight(entry.name, origin.layer.name, expert, origin.transposed, sample)


def _own_file(
    runner: Runner, layers: Sequence[Layer], weights: list[Weight], dataset: str, diagonal: bool
) -> _Contents:
    heights, entries = band_heights(list(runner.layers.values())), []
    for layer in layers:
        experts, rows, width = layer.shape
        headers = stored.Sizes(experts, width, rows, heights[layer]).headers()
        if diagonal:
            del headers[stored.PRODUCTS]
        if diagonal or not runner.predicts:
            del headers[stored.GRADIENTS]
        if not layer.precedes_attention:
            del headers[stored.CACHE]
        entries += [Entry(layer.name + suffix, header) for suffix, header in headers.items()]

    def write(writers: Writers, layer: Layer, expert: int, arrays: dict[str, NDArray]) -> None:
        for suffix, array in arrays.items():
            writers[layer.name + suffix].values.write(expert * array.size, array.reshape(-1))

    return _Contents(entries, stored.metadata_of(weights, dataset, runner.window_count), write)


def _imatrix(
    run: ModelRun, runner: Runner, layers: Sequence[Layer], weights: list[Weight], dataset: str
) -> _Contents:
    """Write an importance matrix, with each weight under every name that a GGUF may give it."""
    by_name, owners = {layer.name: layer for layer in layers}, dict[str, Layer]()
    for weight in weights:
        for name in [weight.name] if run.source.suffix == ".gguf" else gguf_names(weight.name):
            owners.setdefault(name, by_name[weight.input])
    if not owners:
        raise InputError(
            f"qtool does not know llama.cpp's names for the tensors of {run.source.label}: "
            f"observe its GGUF, with --model {run.source.label}"
        )
    entries = [
        entry
        for name, layer in owners.items()
        for entry in imatrix.entries_of(name, layer.shape[0], layer.shape[2])
    ]

    def write(writers: Writers, layer: Layer, expert: int, arrays: dict[str, NDArray]) -> None:
        count = arrays[stored.TOKENS].astype(np.float32).reshape(1)
        for name in [name for name in owners if owners[name] is layer]:
            sums = arrays[stored.SQUARES] * count
            writers[name + imatrix.SUMS].values.write(expert * sums.size, sums)
            writers[name + imatrix.COUNTS].values.write(expert, count)

    keys = imatrix.keys_of(dataset, runner.window_count, run.text.context)
    return _Contents(entries, keys, write)
