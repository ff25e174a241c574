"""Finds a model's matrices, and the order in which it uses them, from a run on a few tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from qtool.models.frameworks.watcher import Use, Watcher
from qtool.ops.products import key_columns, row_keys
from qtool.types.dtype import NDArray


@dataclass(eq=False)
class Layer:
    """A parameter that is one matrix, or a stack with one for each expert."""

    name: str
    weight: Any
    block: Any | None
    transposed: bool = False
    turn: int = 0  # how many layers are first used before it
    last_step: int = 0  # a step is a stretch of products within one block
    is_multiplied: bool = False
    is_embedding: bool = False  # a tied head is both
    is_head: bool = False
    is_last: bool = False  # whether the model uses nothing after it, nor it before
    all_at_once: bool = False  # whether one product serves all its experts
    feeds_residual: bool = False  # whether its output is added to the residual stream as it is
    precedes_attention: bool = False

    def matrices(self, values: Any | None = None) -> Any:
        """Return a view of the parameter, or of values like it, as [experts or 1, N, K]."""
        values = self.weight.data if values is None else values
        values = values.mT if self.transposed else values
        return values[None] if values.ndim == 2 else values

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        experts, rows, width = self.matrices().shape
        return experts, rows, width

    @cached_property
    def keys(self) -> NDArray:
        """The key of each row, as [experts or 1, N]."""
        signs = torch.signbit(self.matrices()[..., key_columns(self.shape[2])])
        return row_keys(signs.cpu().numpy())


def extends(residual: Any, terms: Sequence[Any], total: Any) -> bool:
    """Tell whether an addition is one to the residual stream."""
    return any(term is residual for term in terms) and total.shape == residual.shape


class Trial(Watcher):
    """Describes each layer as the model uses it."""

    def __init__(self, model: Any, blocks: Sequence[Any]) -> None:
        super().__init__([])
        self.residual: Any = None
        self.steps = 0
        self._names = {weight: name for name, weight in model.named_parameters()}
        self._block_of = {weight: block for block in blocks for weight in block.parameters()}
        self._head = getattr(model.get_output_embeddings(), "weight", None)
        self._embedding = getattr(model.get_input_embeddings(), "weight", None)
        self._found: dict[Any, Layer] = {}
        self._products: list[tuple[Layer, Any]] = []  # all stay alive, so no address is used twice

    def before(self, use: Use) -> None:
        if use.weight not in self._names or (
            use.inputs is None and use.weight is not self._embedding
        ):
            return
        layer = self._found.setdefault(use.weight, self._new(use.weight, use.transposed))
        if use.inputs is None:
            layer.is_embedding = True
            return
        if not self._products or self._products[-1][0].block is not layer.block:
            self.steps += 1
        layer.is_multiplied, layer.is_head = True, use.weight is self._head
        layer.last_step, layer.all_at_once = self.steps, use.routed is not None
        self._products.append((layer, None))

    def after(self, uses: Sequence[Use], product: Any) -> Any:
        if self._products and self._products[-1][0].weight is uses[0].weight:
            self._products[-1] = self._products[-1][0], product
        return product

    def cached(self, keys: Any, values: Any) -> None:
        if self._products:
            self._products[-1][0].precedes_attention = True

    def added(self, terms: Sequence[Any], total: Any) -> None:
        if not extends(self.residual, terms, total):
            return
        self.residual = total
        layer, product = self._products[-1] if self._products else (None, None)
        addresses = [term.data_ptr() for term in terms if torch.is_tensor(term)]
        if layer and product is not None and product.data_ptr() in addresses:
            layer.feeds_residual = product.numel() == total.numel()

    def layers(self) -> dict[Any, Layer]:
        """Return the layers by their parameters, in the order of their first use."""
        used = [layer for layer, _ in self._products]
        if used and used[-1].is_head and used.count(used[-1]) == 1:
            used[-1].is_last = True
        ordered = list(self._found.values())
        for block in dict.fromkeys(layer.block for layer in ordered if layer.block is not None):
            self._add_idle_experts(block, ordered)
        for turn, layer in enumerate(ordered):
            layer.turn = turn
        return {layer.weight: layer for layer in ordered}

    def _add_idle_experts(self, block: Any, ordered: list[Layer]) -> None:
        """Experts that are modules may have had no token. Put all in the order of the modules."""
        names = self._names
        weights = [w for w in block.parameters() if w.ndim == 2 and ".experts." in names[w]]
        weights = [weight for weight in weights if "bias" not in names[weight]]
        places = [at for at, layer in enumerate(ordered) if layer.weight in set(weights)]
        if not places:
            return
        last_step = max(layer.last_step for layer in ordered if layer.block is block)
        experts = [self._found.get(weight) or self._new(weight, False) for weight in weights]
        for layer in experts:
            layer.is_multiplied, layer.last_step = True, last_step
        later = [layer for layer in ordered[places[0] :] if layer not in experts]
        ordered[places[0] :] = experts + later

    def _new(self, weight: Any, transposed: bool) -> Layer:
        name = self._names[weight].removesuffix(".weight")
        return Layer(name, weight, self._block_of.get(weight), transposed)
