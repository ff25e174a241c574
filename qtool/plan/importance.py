"""Finds each tensor's statistics in the file of `--activations`.

`qtool observe` names weights as the checkpoint does, and llama-imatrix as the GGUF does. Either
file serves either model. Observe's has a sample of each weight, so one row of a tensor is read
here: it tells which weight a GGUF tensor was, and that the model is the same.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qtool.arrays import Entry, Reader, Shifted
from qtool.errors import InputError
from qtool.formats.activations import Activations, Weight
from qtool.formats.base import Input, listed
from qtool.formats.observed import sample_of
from qtool.models.targets.llama_cpp.checkpoint_names import gguf_names
from qtool.models.targets.llama_cpp.model import layer_of
from qtool.models.targets.llama_cpp.names import EMBEDDINGS, HEAD
from qtool.ops.products import triangle
from qtool.types.dtype import NDArray, Shape

COMPARED = 32  # weights at each end of a model whose samples are compared
_EXPERT = re.compile(r"(.*\.experts)\.([0-9]{1,9})\.(\w+)\.weight")
_STACK_OF = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj", "down_proj": "down_proj"}
# Some families store these as K x N, and others as N x K.
_EITHER_WAY = re.compile(r".*\.(c_(attn|fc|proj)\.weight|experts\.(gate_up|down)_proj)")


class Seen(NamedTuple):
    """What a weight's inputs were like, in the order of its columns."""

    importance: Reader  # mean squares, [K] or [experts, K]; 1 for an expert that saw no token
    # Mean products: the lower triangles row by row, [experts or 1, K(K+1)/2]; 0 for such an expert.
    # They are too many to check in advance, so they may hold NaN.
    products: Reader | None
    tokens: tuple[int, ...]  # for each expert; empty if the file does not say


def seen_of(activations: Activations, entry: Entry[Reader]) -> Seen | None:
    """None if the file has nothing for the tensor, or if its last axis is not its inputs."""
    shape, weight = entry.values.shape, _weight_of(activations, entry)
    if not weight or weight.transposed or not _fits(activations, weight, shape):
        return None
    experts, width, first = math.prod(shape[:-2]), shape[-1], weight.expert or 0
    importance = activations.importance[weight.input]
    products = activations.products.get(weight.input)
    return Seen(
        Shifted(importance, (experts, width) if experts > 1 else (width,), first * width),
        products and Shifted(products, (experts, triangle(width)), first * triangle(width)),
        activations.tokens.get(weight.input, ())[first : first + experts],
    )


def why_unseen(activations: Activations, entry: Entry[Reader]) -> str:
    """The reason that `seen_of` has nothing for the tensor."""
    weight = _weight_of(activations, entry)
    if weight and weight.transposed:
        return f"stored as K x N, and {activations.label} serves only N x K weights, as a GGUF has"
    return f"no entry in {activations.label}"


def check_same_model(seen: Activations, shapes: Mapping[str, Shape], source: Input) -> None:
    """Refuse statistics that cannot be those of the model with these tensors."""
    if problem := _difference(seen, shapes, source):
        raise InputError(
            f"{seen.label} belongs to another model than {source.label}: {problem}. Collect the "
            "statistics on this model, or leave them out"
        )


def _difference(seen: Activations, shapes: Mapping[str, Shape], source: Input) -> str | None:
    names = seen.weights or seen.importance
    found = {name: weight for name in shapes if (weight := _by_name(seen, name, shapes[name]))}
    if not found and not any(_by_sample(seen, entry) for entry in source.entries.values()):
        return f"it is about {listed(names, 2)}, and the model has none of them"
    last_layer = max(map(_layer, [*shapes, *source.unpicked]), default=-1)
    if beyond := [name for name in names if _layer(name) > last_layer]:
        return f"it has {listed(beyond, 1)}, and the model's last layer is {last_layer}"
    for name, weight in found.items():
        # llama-imatrix's entry for an embedding may be about the tokens that were looked up.
        if weight.input not in EMBEDDINGS and not _fits(seen, weight, shapes[name]):
            size, needed = _size_of(seen, weight, shapes[name]), _size(weight, shapes[name])
            return f"it has {size:,} values for {name!r}, which needs {needed:,}"
    comparable = [name for name, weight in found.items() if _comparable(weight, name, source)]
    compared = dict.fromkeys(comparable[:COMPARED] + comparable[-COMPARED:])
    differing = [
        name
        for name in compared
        if not _agrees(found[name], sample_of(source.entries[name].values, found[name].transposed))
    ]
    # The converter to GGUF may change the values of some tensors, which then have no statistics.
    if len(differing) > len(compared) // 2 or any(name in seen.weights for name in differing):
        return f"{listed(differing, 1)} had other values when it was observed"
    return None


def _weight_of(seen: Activations, entry: Entry[Reader]) -> Weight | None:
    named = _by_name(seen, entry.name, entry.values.shape)
    if not (seen.weights and _is_gguf_name(entry.name)) or entry.name in seen.weights:
        return named
    if named and not (named.sample and _is_readable(entry) and _holds_first_row(named, entry.name)):
        return named
    return named if named and _agrees(named, sample_of(entry.values)) else _by_sample(seen, entry)


def _by_name(seen: Activations, name: str, shape: Shape) -> Weight | None:
    """The weight that has this name in either model, described as this tensor is stored."""
    if not seen.weights:
        return Weight(name, name) if name in seen.importance else _in_imatrix(seen, name, shape)
    if name in seen.weights:
        return seen.weights[name]
    expert = _EXPERT.fullmatch(name)
    if expert and (stack := seen.weights.get(f"{expert[1]}.{_STACK_OF.get(expert[3])}")):
        return Weight(name, stack.input, int(expert[2]))  # qtool has split the stack
    layer = seen.layers.get(layer_of(name), []) if _is_gguf_name(name) else []
    weight = next((weight for weight in layer if name in gguf_names(weight.name)), None)
    return weight and _as_in_gguf(weight)


def _in_imatrix(seen: Activations, name: str, shape: Shape) -> Weight | None:
    """llama-imatrix's entry for a tensor of a checkpoint."""
    names = gguf_names(name)
    known = next((other for other in names if other in seen.importance), None)
    if known is None or EMBEDDINGS[0] in names or len(shape) < 2:
        return None
    expert = _EXPERT.fullmatch(name)
    weight = Weight(name, known, int(expert[2]) if expert else None)
    turned = weight._replace(transposed=True)  # a square one might be, so it is not trusted
    return turned if _EITHER_WAY.fullmatch(name) and _fits(seen, turned, shape) else weight


def _by_sample(seen: Activations, entry: Entry[Reader]) -> Weight | None:
    """The weight of the same layer with the first row of this GGUF tensor, in any family."""
    if not (seen.weights and _is_gguf_name(entry.name) and _is_readable(entry)):
        return None
    sample = sample_of(entry.values)
    alike = {
        weight.input: weight
        for weight in map(_as_in_gguf, seen.layers.get(layer_of(entry.name), []))
        if any(weight.sample)
        and _fits(seen, weight, entry.values.shape)
        and _agrees(weight, sample)
    }
    return alike.popitem()[1] if len(alike) == 1 else None


def _as_in_gguf(weight: Weight) -> Weight:
    """There every matrix is N x K, and experts are stacked."""
    return weight._replace(expert=None, transposed=False)


def _is_gguf_name(name: str) -> bool:
    return layer_of(name) >= 0 or name in (HEAD, *EMBEDDINGS)


def _layer(name: str) -> int:
    found = re.search(r"\b(?:blk|layers|h|blocks)\.([0-9]{1,9})", name)
    return int(found[1]) if found else -1


def _size(weight: Weight, shape: Shape) -> int:
    """How many mean squares a tensor needs."""
    width = shape[-2:-1] if weight.transposed else shape[-1:]
    return math.prod(shape[:-2] + width)


def _size_of(seen: Activations, weight: Weight, shape: Shape) -> int:
    """How many the file has for it."""
    size = seen.importance[weight.input].size
    if weight.expert is None:
        return size
    # llama-imatrix's older format does not say how many experts there are.
    experts = len(seen.tokens.get(weight.input, ())) or size // max(1, _size(weight, shape))
    return size // experts if weight.expert < experts else 0


def _fits(seen: Activations, weight: Weight, shape: Shape) -> bool:
    return _size_of(seen, weight, shape) == _size(weight, shape)


def _comparable(weight: Weight, name: str, source: Input) -> bool:
    entry = source.entries.get(name)
    return bool(weight.sample and entry and _is_readable(entry) and _holds_first_row(weight, name))


def _holds_first_row(weight: Weight, name: str) -> bool:
    """The later parts of a matrix that the converter splits do not."""
    return name == weight.name or name not in gguf_names(weight.name)[2:]


def _is_readable(entry: Entry[Reader]) -> bool:
    values = entry.values
    plain = values.dtype.is_wide_float and not entry.quantized and not values.sequential
    return plain and len(values.shape) > 1 and values.size > 0


def _agrees(weight: Weight, sample: NDArray) -> bool:
    """Either may have been rounded to bfloat16, or to one of float16's subnormal numbers."""
    return bool(np.allclose(sample, weight.sample, rtol=2**-7, atol=2**-24))
