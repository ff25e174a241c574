"""Finds out how much the model's predictions depend on each layer's output.

Each label is drawn from the model's own prediction, and g is the gradient of the summed log loss at
a layer's output. A token then counts by |g|^2 in H, and G = mean(g g^T) says how the errors of the
layer's rows act together. Only bands along G's diagonal are kept.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from qtool.models.frameworks.layers import Layer
from qtool.models.frameworks.own_text import SEED, draw
from qtool.models.frameworks.runner import Batch, Runner
from qtool.models.frameworks.sums import InputSums, on_host
from qtool.models.frameworks.watcher import Use, Watcher
from qtool.types.dtype import NDArray

WIDEST_BAND = 1536  # rows
MOST_BYTES = 8 << 30  # bands are made narrower until those of all layers take no more than this
LOGIT_ROWS = 512  # positions that are worked on at once, since a vocabulary can be large


def band_heights(layers: Sequence[Layer]) -> dict[Layer, int]:
    """Return how many rows each band of a layer has. Of a head, only G's diagonal is kept."""
    banded = [layer for layer in layers if not (layer.is_head or layer.is_embedding)]
    rows = sum(layer.shape[0] * layer.shape[1] for layer in banded)
    most = max(1, min(WIDEST_BAND, MOST_BYTES // (4 * max(1, rows))))
    heights = dict.fromkeys(layers, 1)
    for layer in banded:
        bands = -(-layer.shape[1] // most)
        heights[layer] = -(-layer.shape[1] // bands)
    return heights


class Gradients:
    """The result of one forward and one backward pass over all batches.

    The embedding's statistics are complete after it. A row that is looked up acts on the loss
    through g itself, so the products of g take the place of H, or are added to a tied head's.
    """

    def __init__(self, runner: Runner, layers: Sequence[Layer]) -> None:
        """`layers` are those whose gradients are wanted."""
        self._runner = runner
        self._heights, device = band_heights(layers), runner.placement.device
        home = device if runner.placement.whole_model_fits else "cpu"
        self._positions = torch.zeros((), dtype=torch.int64)
        self._sums: dict[Layer, Any] = {}  # [experts, bands, height, height]
        for layer, height in self._heights.items():
            experts, rows, _ = layer.shape
            self._sums[layer] = torch.zeros(
                experts, -(-rows // height), height, height, device=home
            )
        self.embeddings = {
            layer: InputSums(layer.shape[2], False, device)
            for layer in layers
            if layer.is_embedding
        }

    def collect(self, advance: Callable[[int], None]) -> None:
        runner, layers = self._runner, {layer.weight: layer for layer in self._sums}
        embedding = getattr(runner.model.get_input_embeddings(), "weight", None)
        with runner.placement.keeping_blocks(), torch.enable_grad():
            for batch in runner.batches:
                logits = runner.forward(batch, _Hooks(batch, layers, embedding, self._add)).logits
                gradient = self._loss_gradient(logits.detach(), batch.number)
                if logits.requires_grad:  # not in a model whose embedding is no table
                    logits.backward(gradient)
                advance(batch.tokens * runner.ranks.count)
                del logits, gradient
        runner.ranks.add([self._positions, *self._sums.values()])
        for layer, sums in self._sums.items():
            self._sums[layer] = sums.cpu()
        for layer, sums in self.embeddings.items():
            sums.gather(runner.ranks, layer.name)

    def bands(self, layer: Layer, expert: int) -> NDArray:
        """Return the lower triangle of each band of G."""
        sums = self._sums[layer][expert].to(self._runner.placement.device)
        if not layer.is_multiplied:  # one row is looked up for each token, and any may be
            return on_host(torch.full((len(sums), 1), 1 / len(sums)))
        rows, columns = torch.tril_indices(*sums.shape[1:], device=sums.device)
        return on_host(sums[:, rows, columns] / int(self._positions))

    def state(self) -> dict[str, Any]:
        """Return all that this pass has found, for `torch.save`."""
        return {
            "positions": self._positions,
            "sums": list(self._sums.values()),
            "embeddings": [vars(sums) for sums in self.embeddings.values()],
            "batches": [(batch.routes, batch.weights) for batch in self._runner.batches],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._positions = state["positions"]
        self._sums = dict(zip(self._sums, state["sums"], strict=True))
        for sums, saved in zip(self.embeddings.values(), state["embeddings"], strict=True):
            vars(sums).update(saved)
        for batch, saved in zip(self._runner.batches, state["batches"], strict=True):
            batch.routes, batch.weights = saved

    def _loss_gradient(self, logits: Any, seed: int) -> Any:
        generator = torch.Generator(logits.device).manual_seed(SEED - 1 - seed)
        rows = logits.reshape(-1, logits.shape[-1])
        gradient = torch.empty_like(rows)
        for own, out in zip(rows.split(LOGIT_ROWS), gradient.split(LOGIT_ROWS), strict=True):
            probabilities, labels = draw(own, generator)
            out[:] = probabilities.scatter_(1, labels, probabilities.gather(1, labels) - 1)
            if probabilities.sum().isnan():
                raise self._runner.not_finite()
        self._positions += len(rows)
        return gradient.view(logits.shape)

    def _add(self, layer: Layer, use: Use, gradient: Any) -> Any:
        """Add the gradients [tokens, N] at one use of a layer, and return the tokens' weights."""
        if layer.is_embedding and use.inputs is None:  # a lookup
            sums = self.embeddings[layer]
            if layer.is_multiplied:
                sums.add_products(gradient.float())
            else:
                sums.add(gradient)
            return None
        total, height = self._sums[layer][use.expert], self._heights[layer]
        if height == 1:
            squares = (part.float().square() for part in gradient.split(LOGIT_ROWS))
            by_token, by_row = zip(*((s.sum(dim=1), s.sum(dim=0)) for s in squares), strict=True)
            weights, products = torch.cat(by_token), torch.stack(by_row).sum(dim=0)[:, None, None]
        else:
            padded = torch.nn.functional.pad(gradient.float(), (0, -gradient.shape[1] % height))
            bands = padded.unflatten(1, (len(total), height)).swapaxes(0, 1)
            weights, products = torch.linalg.vecdot(padded, padded), bands.mT @ bands
        total += products.to(total.device)
        if layer.is_embedding:
            self.embeddings[layer].add(use.inputs, weights)
        return weights


class _Hooks(Watcher):
    """Has the backward pass report the gradient at each product."""

    def __init__(
        self,
        batch: Batch,
        layers: dict[Any, Layer],
        embedding: Any,
        add: Callable[[Layer, Use, Any], Any],
    ) -> None:
        super().__init__(batch.routes)
        self._batch, self._layers, self._add = batch, layers, add
        self._embedding = embedding
        self._uses: Counter[tuple[int, int]] = Counter()

    def after(self, uses: Sequence[Use], product: Any) -> Any:
        layer = self._layers.get(uses[0].weight)
        if uses[0].weight is self._embedding and not product.requires_grad:
            product = product.detach().requires_grad_().clone()  # the backward pass ends here
        if layer is None or not product.requires_grad:
            return product
        if product._base is not None:  # a view loses its hooks if it is changed in place
            product = product.clone()
        # Where a token's embedding is all zeros, as padding's often is, each norm magnifies the
        # gradient until it overflows. No rounding changes such a product, so it does not count.
        counts = product.any(dim=-2 if uses[0].on_the_left else -1, keepdim=True)
        product.register_hook(lambda gradient: gradient.where(counts, 0))
        for use in uses:
            if use.inputs is None and not layer.is_embedding:
                continue
            key = None
            if use.inputs is not None:
                key = layer.turn, use.expert, self._uses[layer.turn, use.expert]
                self._uses[layer.turn, use.expert] += 1
            if not layer.is_embedding:
                use = use._replace(inputs=None)  # the hook must not keep them alive
            product.register_hook(partial(self._report, layer, use, key))
        return product

    def _report(self, layer: Layer, use: Use, key: Any, gradient: Any) -> None:
        weights = self._add(layer, use, use.outputs(gradient))
        if key:
            self._batch.weights[key] = weights
