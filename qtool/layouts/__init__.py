"""Consumers' checkpoint conventions, as views over the formats."""

from __future__ import annotations

import os

from qtool import formats
from qtool.arrays import Entry, Header, Writer
from qtool.formats.base import Input, Output, ReadOptions, Writers
from qtool.formats.foreign import suffix_of
from qtool.formats.table import BY_SUFFIX

LAYOUTS = ("compressed-tensors",)
CONFIG = "config.json"


class Layout:
    """qtool's own layout, in which each tensor is stored with its record."""

    def arrange(self, output: Output) -> Output:
        """What is stored for the planned tensors; or a refusal, before anything is written."""
        return output

    def writer(self, entry: Entry[Header], stored: Writers) -> Entry[Writer] | None:
        """A planned tensor's writers, from those of the stored ones; None if it is dropped."""
        return stored.get(entry.name)

    def cautions(self, output: Output) -> list[str]:
        """Warnings about what the program that reads the output would make of it."""
        source, suffix = output.source, suffix_of(output.target)
        if source is None or not formats.is_container(output.target, source):
            return []
        own = BY_SUFFIX.get(source.suffix)
        return source.cautions(output.entries) if BY_SUFFIX.get(suffix, own) is own else []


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
    from qtool.layouts.plain_model import PlainModel

    return PlainModel(source)


def model_dtype(source: Input) -> str | None:
    """The type that the weights of a compressed-tensors checkpoint stand for."""
    if not (source.container and source.read_file(CONFIG)):
        return None
    from qtool.layouts.compressed_tensors.model import Model

    model = Model(source)
    return model.dtype.name if model.compression else None
