"""Finds each tensor's importance in the file of `--activations`."""

from __future__ import annotations

import math
from collections.abc import Mapping

from qtool.arrays import Entry, Reader, Shifted
from qtool.errors import InputError
from qtool.formats.activations import Activations
from qtool.formats.base import Input, listed
from qtool.layouts.llama_cpp.model import layer_of
from qtool.layouts.llama_cpp.names import EMBEDDINGS
from qtool.types.dtype import Shape


def check_same_model(seen: Activations, shapes: Mapping[str, Shape], source: Input) -> None:
    """Refuse statistics that cannot be those of the model with these tensors."""
    last_layer = max(map(layer_of, [*shapes, *source.unpicked]), default=-1)
    if not shapes.keys() & seen.importance.keys():
        problem = f"it is about {listed(seen.importance, 2)}, and the model has none of them"
    elif beyond := [name for name in seen.importance if layer_of(name) > last_layer]:
        problem = f"it has {listed(beyond, 1)}, and the model's last layer is {last_layer}"
    elif wrong := [
        name
        for name, reader in seen.importance.items()
        if name in shapes and name not in EMBEDDINGS and reader.size != _size(shapes[name])
    ]:
        found, needed = seen.importance[wrong[0]].size, _size(shapes[wrong[0]])
        problem = f"it has {found:,} values for {wrong[0]!r}, which needs {needed:,}"
    else:
        return
    raise InputError(
        f"{seen.label} belongs to another model than {source.label}: {problem}. Collect the "
        "statistics on this model, or leave them out"
    )


def importance_of(seen: Activations, entry: Entry[Reader]) -> Reader | None:
    """Of the shape [columns], or [experts, columns]. None if the file has none for the tensor."""
    reader, shape = seen.importance.get(entry.name), entry.values.shape
    # An embedding's entry may be about the tokens that were looked up, which is of no use.
    if reader is None or reader.size != _size(shape):
        return None
    experts = math.prod(shape[:-2])
    return Shifted(reader, (experts, shape[-1]) if experts > 1 else shape[-1:], 0)


def _size(shape: Shape) -> int:
    return math.prod(shape[:-2] + shape[-1:])
