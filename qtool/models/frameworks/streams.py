"""Runs the original model beside the one that is being converted, one matrix at a time.

Both pause before each matrix. With x' its input in the converted model, H is taken over x', and the
weights W are moved toward those that give the original's output from x' (as in GPTAQ and Qronos):

    W + a D H^-1,  where D = mean((W x - W x' + h - h') x'^T)

h - h' is the error of the residual stream, if the output is added to it. The share `a` is smaller
where few tokens make D uncertain.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from greenlet import getcurrent

from qtool.models.frameworks.gradients import Gradients
from qtool.models.frameworks.layers import Layer, extends
from qtool.models.frameworks.lockstep import Run, started
from qtool.models.frameworks.runner import Batch, Runner
from qtool.models.frameworks.sums import InputSums, on_host
from qtool.models.frameworks.watcher import Finished, Use
from qtool.ops.factor import damped, damping_for
from qtool.ops.products import MatrixStatistics, find_rows, keys_of, with_gradients
from qtool.types.dtype import NDArray

HALF_TRUSTED = 8  # with so many tokens for each input, half of the correction is made
TEMPERING = 0.6  # the power of the tokens' weights: at 1, D rests on too few of the tokens
DRIFT_VALUES = 1 << 26  # of a layer's output, at a time


class Stage(NamedTuple):
    """One matrix of the model."""

    layer: Layer
    expert: int


class Streams:
    """`layers` are those that will be converted. The others keep their weights."""

    def __init__(self, runner: Runner, gradients: Gradients | None, layers: Sequence[Layer]):
        self.runner, self._gradients = runner, gradients
        self.stages = _in_order(layers)
        self.waiting = set(self.stages)  # those that are not converted yet
        self.converted: dict[Layer, Any] = {}  # each has the shape of its parameter
        self._pairs = [(_Stream(self, b, False), _Stream(self, b, True)) for b in runner.batches]
        self._known: MatrixStatistics | None = None
        self._correction: NDArray | None = None

    def walk(self, finished: Collection[Stage]) -> Iterator[Stage]:
        """Yield each stage when all runs have reached it. A `finished` one is not measured.

        The caller then takes its `statistics`, and calls `replace`. Other ranks only iterate.
        """
        runner, runs = self.runner, [run for pair in self._pairs for run in pair]
        runner.placement.entered = _note_residual
        with started([(run, run.batch) for run in runs], runner.forward):
            for stage in self.stages:
                layer = stage.layer
                runner.placement.bring(layer.block)
                if layer not in self.converted:
                    self.converted[layer] = layer.weight.data.clone()
                self._known = self._correction = None
                if stage not in finished:
                    self._measure(stage)
                yield stage
                self._share(stage)
                self.waiting.remove(stage)
                for run in runs:
                    if run.stop == stage:
                        run.resume()
                self._forget(runs)

    def statistics(self, stage: Stage, weights: NDArray) -> MatrixStatistics | None:
        """Return those of a file's matrix, which holds some of the stage's rows in any order."""
        rows = _rows_of(stage, weights)
        if self._known is None or rows is None:
            return None
        known = self._known
        if self._gradients:
            known = with_gradients(known, rows, self._gradients.bands(*stage))
        if self._correction is None:
            return known
        target = self._correction[rows] * _multipliers(stage, rows, weights)
        return known._replace(target=np.add(target, weights, out=target))

    def replace(self, stage: Stage, weights: NDArray, restored: NDArray) -> None:
        """Have the converted model use what the codes of a file's matrix stand for."""
        if (rows := _rows_of(stage, weights)) is not None:
            matrix = stage.layer.matrices(self.converted[stage.layer])[stage.expert]
            values = torch.from_numpy(restored / _multipliers(stage, rows, weights))
            matrix[torch.from_numpy(rows)] = values.to(matrix.device).to(matrix.dtype)

    def _measure(self, stage: Stage) -> None:
        layer, ranks, drift = stage.layer, self.runner.ranks, None
        if layer.is_embedding:
            if not (self._gradients and layer in self._gradients.embeddings):
                return
            sums = self._gradients.embeddings[layer]
        else:
            sums, drift = self._sums(stage)
            sums.gather(ranks, layer.name)
            ranks.add([drift])
        if ranks.leads:
            tokens = int(sums.tokens)
            squares = sums.mean_squares() if tokens else np.ones(layer.shape[2], np.float32)
            self._known = MatrixStatistics(squares, sums.mean_products(), tokens)
            if drift is not None and drift.any():
                self._correction = _correction(sums, drift)

    def _sums(self, stage: Stage) -> tuple[InputSums, Any]:
        """Return the sums behind H and D, over this rank's batches."""
        layer, device = stage.layer, self.runner.placement.device
        matrix, sums = layer.matrices()[stage.expert], InputSums(layer.shape[2], False, device)
        drift = torch.zeros(matrix.shape, device=device)
        for original, converted in self._pairs:
            if converted.stop != stage:
                continue
            inputs = converted.inputs
            weights = converted.batch.weights_of(*stage, 0, len(inputs))
            weights = None if weights is None else weights**TEMPERING
            sums.add(inputs, weights)
            if original.stop != stage or original.inputs.shape != inputs.shape:
                continue
            step = max(1, DRIFT_VALUES // len(matrix))
            for rows in (slice(first, first + step) for first in range(0, len(inputs), step)):
                missing = ((original.inputs[rows] - inputs[rows]) @ matrix.T).float()
                if layer.feeds_residual:
                    missing += original.residual_rows[rows] - converted.residual_rows[rows]
                if weights is not None:
                    missing *= weights[rows, None]
                drift.addmm_(missing.T, inputs[rows].float())
        return sums, drift

    def _share(self, stage: Stage) -> None:
        whole = self.converted[stage.layer]
        self.runner.ranks.copy_from_leader(whole[stage.expert] if whole.ndim == 3 else whole)

    def _forget(self, runs: Sequence[_Stream]) -> None:
        """Free the converted weights that no run will use again."""
        step = min((run.steps for run in runs), default=0)
        for layer in list(self.converted):
            is_complete = Stage(layer, layer.shape[0] - 1) not in self.waiting
            if is_complete and layer.last_step < step and not layer.is_embedding:
                del self.converted[layer]


class _Stream(Run):
    """One batch in the original model, or in the converted one."""

    def __init__(self, streams: Streams, batch: Batch, is_converted: bool) -> None:
        super().__init__(batch.routes)
        self._streams, self.batch, self._is_converted = streams, batch, is_converted
        self.inputs: Any = None  # of the matrix at which it waits
        self.residual: Any = None
        self.steps = 0
        self._latest: Layer | None = None

    @property
    def residual_rows(self) -> Any:
        return self.residual.reshape(-1, self.residual.shape[-1])

    def before(self, use: Use) -> Any:
        streams, layer = self._streams, self._streams.runner.layers.get(use.weight)
        if layer is None:
            return None
        if use.inputs is not None:
            if self._latest is None or layer.block is not self._latest.block:
                self.steps += 1
            self._latest = layer
        if (stage := Stage(layer, use.expert)) in streams.waiting:
            self.inputs = use.inputs
            self.pause(stage)
            self.inputs = None
            streams.runner.placement.bring(layer.block)
        if not streams.waiting:
            raise Finished
        return streams.converted.get(layer) if self._is_converted else None

    def added(self, terms: Sequence[Any], total: Any) -> None:
        if extends(self.residual, terms, total):
            self.residual = total


def _note_residual(hidden: Any) -> None:
    getcurrent().watcher.residual = hidden


def _in_order(layers: Sequence[Layer]) -> list[Stage]:
    """Return the matrices in the order of their use. A loop over experts takes one at a time."""
    first_turns: dict[str, int] = {}

    def key(stage: Stage) -> tuple[int, int, int]:
        layer = stage.layer
        if layer.shape[0] == 1 or layer.all_at_once:
            return layer.turn, stage.expert, 0
        return (
            first_turns.setdefault(layer.name.rpartition(".")[0], layer.turn),
            stage.expert,
            layer.turn,
        )

    return sorted((Stage(layer, n) for layer in layers for n in range(layer.shape[0])), key=key)


def _correction(sums: InputSums, drift: Any) -> NDArray | None:
    """Return a D H^-1, with H damped as it is for rounding."""
    products, tokens, width = sums.mean_matrix(), int(sums.tokens), drift.shape[1]
    raised = damped(on_host(products.diagonal()), damping_for(width, tokens))
    products.diagonal().copy_(torch.from_numpy(raised))
    lower, failure = torch.linalg.cholesky_ex(products)
    if failure:
        return None
    share = tokens / (tokens + HALF_TRUSTED * width)
    return on_host(share * torch.cholesky_solve(sums.weighted_mean(drift).T, lower).T.contiguous())


def _rows_of(stage: Stage, weights: NDArray) -> NDArray | None:
    return find_rows(keys_of(weights), stage.layer.keys[stage.expert])


def _multipliers(stage: Stage, rows: NDArray, weights: NDArray) -> NDArray:
    """Return how much larger each row is in the file: a converter may have folded in a factor."""
    matrix = stage.layer.matrices()[stage.expert]
    own = on_host(torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32))[rows]
    stored = np.sqrt(np.vecdot(weights, weights))
    ratios = np.divide(stored, own, out=np.ones_like(own), where=(own > 0) & (stored > 0))
    return np.where(np.abs(ratios - 1) < 0.01, np.float32(1), ratios)[:, None]
