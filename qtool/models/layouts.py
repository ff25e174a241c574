"""Consumers' checkpoint conventions, as views over the formats."""

from __future__ import annotations

from collections.abc import Container, Iterable

from qtool import formats
from qtool.arrays import Entry, Header, Reader, Writer
from qtool.errors import InputError
from qtool.formats.base import Input, Output, ReadOptions, Writers
from qtool.formats.foreign import suffix_of
from qtool.formats.table import BY_SUFFIX

LAYOUTS = ("compressed-tensors",)
CONFIG = "config.json"
GPTQ_CONFIG = "quantize_config.json"  # early GPTQ checkpoints have their settings only here


class Layout:
    """qtool's own layout, in which each tensor is stored with its record."""

    def inputs(
        self, source: Input, converted: Container[str], target: str
    ) -> Iterable[Entry[Reader]]:
        """The tensors to plan: those that are `converted`, and the others as they are copied."""
        return source.entries.values()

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
    """`formats.open_input`, with the weights that another program quantized joined together."""
    return formats.open_input(spec, options, _join_weights)


def _join_weights(source: Input, picked: str | None) -> None:
    described = any(source.read_file(name) is not None for name in (CONFIG, GPTQ_CONFIG))
    in_safetensors = source.suffix in ("", ".safetensors")
    if described or (in_safetensors and any(n.endswith(".weight_scale") for n in source.entries)):
        from qtool.models.vendors import unpack

        unpack(source)
    if source.vendor and picked in source.vendor.stored and picked not in source.entries:
        source.entries, source.vendor = dict(source.vendor.stored), None  # one part of a weight


def refuse_unread(source: Input) -> None:
    """Refuse a checkpoint that is quantized in a way that qtool does not read."""
    if source.vendor and source.vendor.unread:
        raise InputError(
            f"{source.label}: {source.vendor.unread}. Start from the original model, or "
            "dequantize this one with the program that made it"
        )


def outdated_files(source: Input, converted: Container[str]) -> list[str]:
    """The files that describe weights which the run stores in another way."""
    weights = source.vendor.weight_of.values() if source.vendor else ()
    return [GPTQ_CONFIG] if any(name in converted for name in weights) else []


def layout_of(source: Input) -> Layout:
    """The layout in which to write what was read from `source`."""
    described = source.read_file(CONFIG)
    if not (source.container and (described or source.vendor)):
        return Layout()
    from qtool.models.targets.plain import PlainFile, PlainModel

    if not described:
        return PlainFile(source)
    layout = PlainModel(source)
    if source.vendor and source.vendor.method and layout.model.family.stacked_experts == "K x N":
        from qtool.models.experts import RestackedModel

        return RestackedModel(source)
    return layout


def model_dtype(source: Input) -> str | None:
    """The type that the quantized weights of another program's checkpoint stand for."""
    if not (source.container and source.vendor and source.read_file(CONFIG)):
        return None
    from qtool.models.model import Model

    return Model(source).dtype.name
