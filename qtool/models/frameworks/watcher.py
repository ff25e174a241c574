"""Sees each product of a weight with its inputs, as a model runs.

It watches PyTorch's functions and not the modules, since stacked experts, routers and GPT-2's
layers are no `Linear`. So no family needs code here.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

# Where each function has its first factor. The second follows.
FACTORS = {"linear": 0, "matmul": 0, "__matmul__": 0, "mm": 0, "bmm": 0, "addmm": 1}
ADDITIONS = {"add", "add_", "__add__", "__iadd__", "__radd__"}


class Finished(Exception):
    """A watcher raises this once it needs nothing more from the model."""


class Use(NamedTuple):
    """A matrix of a parameter, with what it is multiplied by."""

    weight: Any
    expert: int
    inputs: Any  # [tokens, K]; None if rows of an embedding are looked up
    transposed: bool = False  # whether the parameter holds the matrix as K x N
    on_the_left: bool = False  # whether the product has a column for each token
    routed: Any = None  # where all experts multiply at once, the tokens that are meant for this one

    def outputs(self, product: Any) -> Any:
        """Return this use's part of the product, or of its gradient, as [tokens, N]."""
        product = product.mT if self.on_the_left else product
        if self.routed is not None:
            return product[self.expert][self.routed]
        return product.reshape(-1, product.shape[-1])


class Watcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Watches one run of a model on one batch. Subclasses say what to do with what it sees.

    `routes` holds the routers' choices. The first run on a batch records them, and later runs
    repeat them, so that each expert gets the same tokens in all runs.
    """

    def __init__(self, routes: list[Any]) -> None:
        super().__init__()
        self._routes, self._choices = routes, 0
        self._has_keys = False

    def before(self, use: Use) -> Any:
        """Return values to use in place of the whole parameter, or None."""

    def after(self, uses: Sequence[Use], product: Any) -> Any:
        """Return the product with which the model goes on."""
        return product

    def cached(self, keys: Any, values: Any) -> None:
        """See what attention takes from the KV cache. One of the two may be None."""

    def added(self, terms: Sequence[Any], total: Any) -> None:
        """See an addition, which may be to the residual stream."""

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in FACTORS or name == "embedding":
            return self._multiply(func, name, list(args), kwargs)
        result = func(*args, **kwargs)
        if name in ADDITIONS:
            self.added(args[:2], result)
        elif name == "scaled_dot_product_attention" and len(args) > 2:
            self.cached(args[1], args[2])
        elif name == "topk" and args:
            return self._route(args[0], kwargs.get("dim", args[2] if args[2:] else -1), result)
        return result

    def _multiply(self, func: Any, name: str, args: list[Any], kwargs: Mapping[str, Any]) -> Any:
        place, uses = _uses_in(name, args)
        if not uses:
            if name == "matmul" and all(factor.ndim == 4 for factor in args[:2]):
                # Attention that is written out multiplies by the keys, and then by the values.
                self.cached(*((None, args[1]) if self._has_keys else (args[1], None)))
                self._has_keys = not self._has_keys
            return func(*args, **kwargs)
        other = [self.before(use) for use in uses][-1]
        if other is not None:
            matrix = args[place]
            start = matrix.storage_offset() - uses[0].weight.storage_offset()
            args[place] = other.as_strided(matrix.shape, matrix.stride(), start)
        return self.after(uses, func(*args, **kwargs))

    def _route(self, scores: Any, axis: int, chosen: Any) -> Any:
        self._choices += 1
        if self._choices > len(self._routes):
            self._routes.append(chosen.indices.clone())
        indices = self._routes[self._choices - 1]
        if indices.shape != chosen.indices.shape:
            return chosen
        return type(chosen)((scores.gather(axis, indices), indices.clone()))


def _uses_in(name: str, args: Sequence[Any]) -> tuple[int, list[Use]]:
    """Return which argument of a function is a parameter or a part of one, and its uses."""
    if name == "embedding":
        is_table = len(args) > 1 and isinstance(args[1], torch.nn.Parameter)
        return 1, [Use(args[1], 0, None)] if is_table else []
    first = FACTORS[name]
    factors = args[first : first + 2]
    if len(factors) < 2 or min(factor.ndim for factor in factors) < 2:
        return 0, []
    left, right = factors[0], factors[1].mT if name == "linear" else factors[1]
    if uses := list(_uses(left, right)):
        return first + 1, uses
    return first, [use._replace(on_the_left=True) for use in _uses(right.mT, left.mT)]


def _uses(inputs: Any, matrix: Any) -> Iterator[Use]:
    """Yield the uses in `inputs @ matrix`, if that is a parameter, or one or all of its experts."""
    weight = matrix if matrix._base is None else matrix._base
    if not (isinstance(weight, torch.nn.Parameter) and weight.ndim in (2, 3)):
        return
    transposed = _layout(matrix) == _layout(weight)
    if not transposed and _layout(matrix) != _layout(weight.mT):
        return
    inputs = inputs.detach()
    if matrix.ndim == 2:
        expert = (matrix.storage_offset() - weight.storage_offset()) // weight.stride(0)
        yield Use(weight, expert, inputs.reshape(-1, inputs.shape[-1]), transposed)
    elif matrix.shape[:-2] == weight.shape[:-2] == inputs.shape[:-2]:
        # Llama 4 gives every expert every token, as zeros if it is meant for another.
        for expert, rows in enumerate(inputs):
            routed = rows.any(dim=1)
            yield Use(weight, expert, rows[routed], transposed, routed=routed)


def _layout(tensor: Any) -> object:
    return tensor.shape[-2:], tensor.stride()[-2:]
