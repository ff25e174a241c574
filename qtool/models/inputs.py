"""Opens an input, with the weights that another program quantized joined together."""

from __future__ import annotations

from qtool import formats
from qtool.formats.base import Input, ReadOptions


def open_input(spec: str, options: ReadOptions) -> Input:
    return formats.open_input(spec, options, _with_joined_weights)


def _with_joined_weights(source: Input, picked: str | None) -> Input:
    is_folder, in_safetensors = not source.suffix, source.suffix == ".safetensors"
    if not (is_folder or (in_safetensors and any("weight_scale" in n for n in source.entries))):
        return source
    from qtool.models.vendors import unpacked

    joined = unpacked(source)
    picks_a_part = picked in source.entries and picked not in joined.entries
    return source if picks_a_part else joined
