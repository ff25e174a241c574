"""Consumers' checkpoint conventions, as views over the formats."""

from __future__ import annotations

import os

from qtool import formats
from qtool.arrays import Entry, Writer
from qtool.formats.base import Input, Output, ReadOptions, Writers

LAYOUTS = ("compressed-tensors",)
CONFIG = "config.json"


class Layout:
    """qtool's own layout, in which each tensor is stored with its record."""

    def arrange(self, output: Output) -> Output:
        """What is stored for the planned tensors; or a refusal, before anything is written."""
        return output

    def writer(self, name: str, stored: Writers) -> Entry[Writer] | None:
        """A planned tensor's writers, from those of the stored ones; None if it is dropped."""
        return stored.get(name)


def open_input(spec: str, options: ReadOptions) -> Input:
    """`formats.open_input`, with a compressed-tensors checkpoint's weights as quantized tensors."""
    path, _, name = (spec, "", "") if os.path.lexists(spec) else spec.rpartition(":")
    if not os.path.isfile(os.path.join(path or os.devnull, CONFIG)):
        return formats.open_input(spec, options)
    from qtool.layouts.compressed_tensors.reading import unpack

    source = formats.open_input(path, options)
    try:
        unpack(source)
        if name:
            source.pick(name)
    except BaseException:
        source.close()
        raise
    return source


def layout_of(source: Input) -> Layout:
    """The layout in which to write what was read from `source`."""
    if not (source.container and source.read_file(CONFIG)):
        return Layout()
    from qtool.layouts.compressed_tensors.reading import PlainModel

    return PlainModel(source)


def model_dtype(source: Input) -> str | None:
    """The type that the weights of a compressed-tensors checkpoint stand for."""
    if not (source.container and source.read_file(CONFIG)):
        return None
    from qtool.layouts.compressed_tensors.model import Model

    model = Model(source)
    return model.dtype.name if model.compression else None
