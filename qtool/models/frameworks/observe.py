"""Takes all batches through a model, one block at a time, and gives each layer's statistics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from qtool.formats import statistics_file as stored
from qtool.models.frameworks.gradients import Gradients
from qtool.models.frameworks.layers import Layer
from qtool.models.frameworks.lockstep import Run, started
from qtool.models.frameworks.runner import Batch, Runner
from qtool.models.frameworks.sums import InputSums, on_host
from qtool.models.frameworks.watcher import Finished, Use
from qtool.types.dtype import NDArray


class Observer:
    """Holds the sums of the layers that are in use. Without `gradients`, tokens count alike."""

    def __init__(self, runner: Runner, gradients: Gradients | None, diagonal: bool) -> None:
        self.runner, self._gradients, self._diagonal = runner, gradients, diagonal
        self._sums: dict[tuple[Layer, int], InputSums] = {}
        self._cache_ranges: dict[Layer, Any] = {}

    def statistics(
        self, advance: Callable[[int], None]
    ) -> Iterator[tuple[Layer, int, dict[str, NDArray]]]:
        """Yield each layer and expert, once it is complete, with its arrays by their suffixes."""
        runner, left = self.runner, list(self.runner.layers.values())
        runs = [_Observing(self, batch) for batch in runner.batches]
        with started(zip(runs, runner.batches, strict=True), runner.forward):
            for step in range(1, runner.steps + 1):
                for run in runs:
                    while run.stop is not None and (run.steps <= step or step == runner.steps):
                        run.resume()
                advance(runner.tokens // runner.steps)
                for layer in [layer for layer in left if layer.last_step <= step]:
                    left.remove(layer)
                    for expert in range(layer.shape[0]):
                        yield layer, expert, self._arrays(layer, expert)

    def sums_of(self, layer: Layer, expert: int) -> InputSums:
        if (layer, expert) not in self._sums:
            device = self.runner.placement.device
            self._sums[layer, expert] = InputSums(layer.shape[2], self._diagonal, device)
        return self._sums[layer, expert]

    def cache_range_of(self, layer: Layer) -> Any:
        """Return the largest magnitudes so far of the keys and the values that follow a layer."""
        if layer not in self._cache_ranges:
            self._cache_ranges[layer] = torch.zeros(2, device=self.runner.placement.device)
        return self._cache_ranges[layer]

    def is_complete(self, layer: Layer) -> bool:
        """Tell whether the pass for the gradients has collected the layer's statistics."""
        return self._gradients is not None and layer.is_embedding

    def _arrays(self, layer: Layer, expert: int) -> dict[str, NDArray]:
        ranks, gradients = self.runner.ranks, self._gradients
        if gradients and self.is_complete(layer):
            sums = gradients.embeddings[layer]
        else:
            sums = self.sums_of(layer, expert)
            del self._sums[layer, expert]
            sums.gather(ranks, layer.name)
        arrays = {
            stored.TOKENS: on_host(sums.tokens),
            stored.SQUARES: sums.mean_squares(),
            stored.LARGEST: on_host(sums.largest),
            stored.ROW_KEYS: layer.keys[expert],
        }
        if not self._diagonal:
            arrays[stored.PRODUCTS] = sums.mean_products()
        if gradients:
            arrays[stored.GRADIENTS] = gradients.bands(layer, expert)
        if layer.precedes_attention and not expert:
            ranks.keep_largest(self.cache_range_of(layer))
            arrays[stored.CACHE] = on_host(self.cache_range_of(layer))
        return arrays


class _Observing(Run):
    """Adds one batch's inputs to the sums, and pauses at the first product of each block."""

    def __init__(self, observer: Observer, batch: Batch) -> None:
        super().__init__(batch.routes)
        self._observer, self._batch = observer, batch
        self._uses: Counter[tuple[Layer, int]] = Counter()
        self._latest: Layer | None = None
        self.steps = 0

    def before(self, use: Use) -> None:
        observer, layer = self._observer, self._observer.runner.layers.get(use.weight)
        if layer is None or use.inputs is None:
            return
        if self._latest is None or layer.block is not self._latest.block:
            self.steps += 1
            self.pause(self.steps)
            observer.runner.placement.bring(layer.block)
        self._latest, number = layer, self._uses[layer, use.expert]
        self._uses[layer, use.expert] += 1
        if not observer.is_complete(layer):
            weights = self._batch.weights_of(layer, use.expert, number, len(use.inputs))
            observer.sums_of(layer, use.expert).add(use.inputs, weights)
        if layer.is_last:
            raise Finished

    def cached(self, keys: Any, values: Any) -> None:
        if self._latest and self._latest.precedes_attention:
            largest = self._observer.cache_range_of(self._latest)
            for index, tensor in enumerate((keys, values)):
                if tensor is not None:
                    largest[index] = torch.maximum(largest[index], tensor.abs().max())
