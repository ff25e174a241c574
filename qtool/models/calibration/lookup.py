"""Finds each tensor's statistics in a file of them.

`qtool observe` names weights as the checkpoint does, and llama-imatrix as the GGUF does. Either
file serves either model. Observe's has a sample of each weight, so one row of a tensor is read
here: it tells which weight a GGUF tensor was, and that the model is the same.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from qtool.arrays import Entry, Reader, Shifted
from qtool.errors import InputError
from qtool.formats.base import Input, listed
from qtool.formats.statistics import StatisticsFile, Weight
from qtool.formats.statistics_file import sample_of
from qtool.models.names import expert_of, place
from qtool.models.targets.llama_cpp.checkpoint_names import gguf_names
from qtool.models.targets.llama_cpp.names import EMBEDDINGS, HEAD
from qtool.ops.products import keys_of
from qtool.plan.statistics import TensorStatistics
from qtool.types.dtype import Shape

COMPARED = 32  # weights at each end of a model whose samples are compared
_STACK_OF = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj", "down_proj": "down_proj"}
# Some families store these as K x N, and others as N x K.
_EITHER_WAY = re.compile(r".*\.(c_(attn|fc|proj)\.weight|experts\.(gate_up|down)_proj)")


class ModelStatistics:
    """A file of statistics, which has been checked against the model that it is to serve."""

    def __init__(self, file: StatisticsFile, source: Input, shapes: Mapping[str, Shape]) -> None:
        """`shapes` has all tensors of the model, of which `source` may be only one shard."""
        self.file, self.label = file, file.label
        if problem := self._difference(source, shapes):
            raise InputError(
                f"{file.label} belongs to another model than {source.label}: {problem}. Collect "
                "the statistics on this model, or leave them out"
            )

    @property
    def has_products(self) -> bool:
        return self.file.products.keys() == self.file.importance.keys()

    @property
    def has_gradients(self) -> bool:
        return self.has_products and bool(self.file.gradients)

    def of(self, entry: Entry[Reader]) -> TensorStatistics | None:
        """Return None if the file has nothing for the tensor, or its last axis is no input."""
        file, shape, weight = self.file, entry.values.shape, self._weight_of(entry)
        if not weight or weight.transposed:
            return None
        experts, width, first = math.prod(shape[:-2]), shape[-1], weight.expert or 0
        if not self._fits(weight, shape):
            if weight.input not in file.row_keys or not self._fits(weight, shape[-2:]):
                return None
            experts = 1  # the converter has cut one matrix into one for each head

        def own_part(arrays: Mapping[str, Reader]) -> Reader | None:
            if (whole := arrays.get(weight.input)) is None:
                return None
            each = whole.shape[1:]
            return Shifted(whole, (experts, *each), first * math.prod(each))

        squares = file.importance[weight.input]
        return TensorStatistics(
            Shifted(squares, (experts, width) if experts > 1 else (width,), first * width),
            own_part(file.products),
            file.tokens.get(weight.input, ())[first : first + experts],
            own_part(file.row_keys),
            own_part(file.gradients),
        )

    def why_missing(self, entry: Entry[Reader]) -> str | None:
        """Return why `of` has nothing for the tensor, or None if that is to be expected."""
        if entry.name in (HEAD, *EMBEDDINGS):  # llama-imatrix passes over these by default
            return None
        weight = self._weight_of(entry)
        if weight and weight.transposed:
            return f"stored as K x N, and {self.label} serves only N x K weights, as a GGUF has"
        return f"no entry in {self.label}"

    def largest_input(self, entry: Entry[Reader]) -> float | None:
        """Return the largest magnitude of the layer's inputs. An idle expert gets its layer's."""
        weight = self._weight_of(entry)
        if not weight or weight.input not in self.file.largest:
            return None
        largest = self.file.largest[weight.input].values()
        own = 0 if weight.expert is None else largest[weight.expert]
        return float(own or largest.max())

    def cache_ranges(self) -> dict[str, tuple[float, float]]:
        """Return the largest magnitudes of each attention module's keys and values, as cached."""
        return {
            name.rsplit(".", 2)[0]: tuple(self.file.cache[weight.input].values().tolist())
            for name, weight in self.file.weights.items()
            if weight.input in self.file.cache
        }

    @cached_property
    def _layers(self) -> dict[int | None, list[Weight]]:
        """The file's weights by their layer's number. Expert 0 stands for all."""
        layers: dict[int | None, list[Weight]] = {}
        for weight in self.file.weights.values():
            if not weight.expert:
                layers.setdefault(place(weight.name).layer, []).append(weight)
        return layers

    def _difference(self, source: Input, shapes: Mapping[str, Shape]) -> str | None:
        """Return what shows that these are another model's statistics."""
        names = self.file.weights or self.file.importance
        found = {name: weight for name in shapes if (weight := self._by_name(name, shapes[name]))}
        if not found and not any(map(self._by_first_row, source.entries.values())):
            return f"it is about {listed(names, 2)}, and the model has none of them"
        last_layer = max(map(_layer, [*shapes, *source.unpicked]), default=-1)
        if beyond := [name for name in names if _layer(name) > last_layer]:
            return f"it has {listed(beyond, 1)}, and the model's last layer is {last_layer}"
        for name, weight in found.items():
            # llama-imatrix's entry for an embedding may be about the tokens that were looked up.
            if weight.input not in EMBEDDINGS and not self._fits(weight, shapes[name]):
                size, needed = self._size_of(weight, shapes[name]), _size(weight, shapes[name])
                return f"it has {size:,} values for {name!r}, which needs {needed:,}"
        comparable = [name for name, weight in found.items() if _comparable(weight, name, source)]
        compared = dict.fromkeys(comparable[:COMPARED] + comparable[-COMPARED:])
        differing = [name for name in compared if not _agrees(found[name], source.entries[name])]
        # The converter to GGUF may move the values of some tensors, which then have no statistics.
        if len(differing) > len(compared) // 2 or any(name in names for name in differing):
            return f"{listed(differing, 1)} had other values when it was observed"
        return None

    def _weight_of(self, entry: Entry[Reader]) -> Weight | None:
        named, weights = self._by_name(entry.name, entry.values.shape), self.file.weights
        if not (weights and _is_gguf_name(entry.name)) or entry.name in weights:
            return named
        if named and not (named.sample and is_readable(entry)):
            return named
        if named and (not _holds_first_row(named, entry.name) or _agrees(named, entry)):
            return named
        return self._by_first_row(entry)

    def _by_name(self, name: str, shape: Shape) -> Weight | None:
        """Return the weight of this name in either model, described as this tensor is stored."""
        weights = self.file.weights
        if not weights:
            in_file = name in self.file.importance
            return Weight(name, name) if in_file else self._in_imatrix(name, shape)
        if name in weights:
            return weights[name]
        expert = expert_of(name)
        if expert and (stack := weights.get(f"{expert.parent}.{_STACK_OF.get(expert.projection)}")):
            return Weight(name, stack.input, expert.number)  # qtool has split the stack
        layer = self._layers.get(place(name).layer, []) if _is_gguf_name(name) else []
        candidates = [weight for weight in layer if name in gguf_names(weight.name)]
        # An embedding may stand for a GGUF's head too, but a head of its own comes first.
        weight = min(candidates, key=lambda w: gguf_names(w.name).index(name), default=None)
        return weight and _as_in_gguf(weight)

    def _in_imatrix(self, name: str, shape: Shape) -> Weight | None:
        """Return llama-imatrix's entry for a tensor of a checkpoint."""
        names = gguf_names(name)
        known = next((other for other in names if other in self.file.importance), None)
        if known is None or EMBEDDINGS[0] in names or len(shape) < 2:
            return None
        expert = expert_of(name)
        weight = Weight(name, known, expert.number if expert else None)
        turned = weight._replace(transposed=True)  # a square one might be, so it is not trusted
        return turned if _EITHER_WAY.fullmatch(name) and self._fits(turned, shape) else weight

    def _by_first_row(self, entry: Entry[Reader]) -> Weight | None:
        """Return the weight of the same layer that has this GGUF tensor's first row."""
        if not (self.file.weights and _is_gguf_name(entry.name) and is_readable(entry)):
            return None
        values, width = entry.values, entry.values.shape[-1]
        key = keys_of(values.dtype.decode(values.chunk(0, width), width))
        alike = {}
        for weight in map(_as_in_gguf, self._layers.get(place(entry.name).layer, [])):
            if keys := self.file.row_keys.get(weight.input):
                has_width = self.file.importance[weight.input].size == keys.shape[0] * width
                has_row = has_width and key != 0 and key in keys.chunk(0, keys.shape[1])
            else:
                fits = any(weight.sample) and self._fits(weight, values.shape)
                has_row = fits and _agrees(weight, entry)
            if has_row:
                alike[weight.input] = weight
        return alike.popitem()[1] if len(alike) == 1 else None

    def _size_of(self, weight: Weight, shape: Shape) -> int:
        """Return how many mean squares the file has for a tensor."""
        size = self.file.importance[weight.input].size
        if weight.expert is None:
            return size
        # llama-imatrix's older format does not say how many experts there are.
        tokens = self.file.tokens.get(weight.input, ())
        experts = len(tokens) or size // max(1, _size(weight, shape))
        return size // experts if weight.expert < experts else 0

    def _fits(self, weight: Weight, shape: Shape) -> bool:
        return self._size_of(weight, shape) == _size(weight, shape)


def _as_in_gguf(weight: Weight) -> Weight:
    """Describe a weight as a GGUF has it: every matrix is N x K, and experts are stacked."""
    return weight._replace(expert=None, transposed=False)


def _is_gguf_name(name: str) -> bool:
    return place(name).stack == "blk" or name in (HEAD, *EMBEDDINGS)


def _layer(name: str) -> int:
    layer = place(name).layer
    return -1 if layer is None else layer


def _size(weight: Weight, shape: Shape) -> int:
    """Return how many mean squares a tensor needs."""
    width = shape[-2:-1] if weight.transposed else shape[-1:]
    return math.prod(shape[:-2] + width)


def _comparable(weight: Weight, name: str, source: Input) -> bool:
    entry = source.entries.get(name)
    return bool(weight.sample and entry and is_readable(entry) and _holds_first_row(weight, name))


def _holds_first_row(weight: Weight, name: str) -> bool:
    """Tell whether the tensor starts as the weight does. Later parts of a split matrix do not."""
    return name == weight.name or name not in gguf_names(weight.name)[2:]


def is_readable(entry: Entry[Reader]) -> bool:
    values = entry.values
    plain = values.dtype.is_wide_float and not entry.quantized and not values.sequential
    return plain and len(values.shape) > 1 and values.size > 0


def _agrees(weight: Weight, entry: Entry[Reader]) -> bool:
    """Tell whether the tensor has the weight's sample.

    Either may have been rounded to bfloat16, or to one of float16's subnormal numbers. The
    converter to GGUF also folds some families' multipliers into their matrices.
    """
    found = sample_of(entry.values, weight.transposed).astype(np.float64)
    wanted = np.array(weight.sample)
    if entry.name != weight.name and found.any() and wanted.any():
        wanted *= np.linalg.norm(found) / np.linalg.norm(wanted)
    return bool(np.allclose(found, wanted, rtol=2**-7, atol=2**-24))
