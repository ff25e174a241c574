"""A model that is written without `--layout`, and the config that keeps it true."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Iterable

from qtool import formats
from qtool.arrays import Entry, Reader
from qtool.errors import InputError
from qtool.formats.base import Input, Output, listed
from qtool.models.layouts import Layout
from qtool.models.model import QUANTIZATION, Model
from qtool.types.dtype import DType

# These describe activations, so a plain checkpoint has no use for them.
ACTIVATIONS = re.compile(
    r".*\.(input|output|q|k|v|kv|prob)_(scale|global_scale|zero_point)|.*[._]activation_scale"
)
COMFY_MARKS = (".comfy_quant", "_quantization_metadata")


class PlainFile(Layout):
    """An output without a layout. Another program's weights stay as stored, unless converted."""

    def __init__(self, source: Input) -> None:
        self.source = source
        self.weights = set(source.vendor.weight_of.values() if source.vendor else ())

    def inputs(
        self, source: Input, converted: Container[str], target: str
    ) -> Iterable[Entry[Reader]]:
        vendor = source.vendor
        # A file has no place for a folder's config, so there each weight gets qtool's record.
        if not vendor or (vendor.method and not formats.is_folder(target, source)):
            return source.entries.values()
        entries: dict[str, Entry[Reader]] = {}
        for name, stored in vendor.stored.items():
            weight = vendor.weight_of.get(name, name)
            if weight not in converted:
                entries[name] = stored
            elif name == weight or weight not in vendor.stored:
                entries[weight] = source.entries[weight]
        for weight in self.weights:
            if weight in converted:
                entries.pop(weight.removesuffix("weight") + "input_scale", None)
        return entries.values()

    def cautions(self, output: Output) -> list[str]:
        vendor = self.source.vendor
        if vendor and vendor.unread:
            return [f"{vendor.unread}. Its stored tensors are taken one by one, as they are"]
        if not vendor or vendor.method or not self._kept(output) < self.weights:
            return []
        names = [*getattr(self.source, "metadata", ()), *(entry.name for entry in output.entries)]
        if marks := [name for name in names if name.endswith(COMFY_MARKS)]:
            return [f"{listed(marks, 2)} would tell ComfyUI that the weights are still float8"]
        return []

    def _kept(self, output: Output) -> set[str]:
        """The weights that the output holds as they were stored."""
        vendor = self.source.vendor
        assert vendor
        copies = (e.name for e in output.entries if e is vendor.stored.get(e.name))
        return {vendor.weight_of[name] for name in copies if name in vendor.weight_of}


class PlainModel(PlainFile):
    """A checkpoint without a layout. Converting quantized weights drops their config."""

    def __init__(self, source: Input) -> None:
        super().__init__(source)
        self.model = Model(source)

    def arrange(self, output: Output) -> Output:
        if not formats.is_folder(output.target, output.source):
            return output
        model, vendor, dtype = self.model, self.source.vendor, self._new_dtype(output)
        if not (vendor and vendor.method and self._converts_weights(output)):
            kept = model.config.get(QUANTIZATION)
            retype = dtype and (kept or not vendor or not vendor.method)  # none lies deeper
            return output._replace(files=model.config_file(kept, dtype)) if retype else output
        entries = [entry for entry in output.entries if not ACTIVATIONS.fullmatch(entry.name)]
        # A weight goes where its scale was.
        origins = {n: n + "_scale" for n in self.weights if n + "_scale" in vendor.weight_of}
        return output._replace(
            entries=entries, origins=origins, files=model.config_file(None, dtype)
        )

    def cautions(self, output: Output) -> list[str]:
        if not any(entry.quantized for entry in output.entries):
            return super().cautions(output)
        return [
            *super().cautions(output),
            "transformers and vLLM do not load codes stored this way: for them, use --layout "
            "compressed-tensors, or --fake",
        ]

    def _converts_weights(self, output: Output) -> bool:
        """Whether all of the quantized weights are converted. Only all or none can be."""
        assert self.source.vendor
        kept, results = self._kept(output), {entry.name: entry for entry in output.entries}
        if kept == self.weights:
            return False
        left = kept | {
            name
            for name in self.weights - kept
            if not (results[name].quantized or results[name].values.dtype.is_wide_float)
        }
        if left:
            raise InputError(
                f"{self.source.label} is a {self.source.vendor.method} checkpoint, and "
                f"{listed(sorted(left), 2)} would not load from the output: first dequantize all "
                "of it"
            )
        return True

    def _new_dtype(self, output: Output) -> DType | None:
        """The type of most of the output's floats, if the run makes it another than the model's."""
        before, after = Counter[DType](), Counter[DType]()
        for sizes, entries in (
            (before, self.model.source.entries.values()),
            (after, output.entries),
        ):
            for entry in entries:
                sizes[entry.values.dtype] += entry.values.size
        most = max(after, key=after.__getitem__)
        changed = most.is_wide_float and after[most] > before[most]
        return most if changed and most is not self.model.dtype else None
