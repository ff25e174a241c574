"""A model's folder that is written without `--layout`, and the config that keeps it true."""

from __future__ import annotations

import re
from collections import Counter

from qtool import formats
from qtool.errors import InputError
from qtool.formats.base import Input, Output, listed
from qtool.layouts import Layout
from qtool.layouts.compressed_tensors.model import QUANTIZATION, Model
from qtool.types.dtype import DType

# These describe activations, so a plain checkpoint has no use for them.
_ACTIVATIONS = re.compile(r".*\.(input|output|q|k|v)_(scale|global_scale|zero_point)")


class PlainModel(Layout):
    """If it was read as compressed-tensors, the output no longer is."""

    def __init__(self, source: Input) -> None:
        self.model = Model(source)

    def arrange(self, output: Output) -> Output:
        if not formats.is_folder(output.target, output.source):
            return output
        model, source, dtype = self.model, self.model.source, self._new_dtype(output)
        if not model.compression:
            kept = model.config.get(QUANTIZATION)
            return output._replace(files=model.config_file(kept, dtype)) if dtype else output
        weights = {name for name, entry in source.entries.items() if entry.quantized}
        if left := [
            e.name
            for e in output.entries
            if e.quantized or (e.name in weights and not e.values.dtype.is_wide_float)
        ]:
            raise InputError(
                f"{source.label} is a compressed-tensors checkpoint, and {listed(left, 2)} would "
                "not load from the output: first dequantize all of it"
            )
        entries = [entry for entry in output.entries if not _ACTIVATIONS.fullmatch(entry.name)]
        origins = {name: name + "_scale" for name in weights}
        return output._replace(
            entries=entries, origins=origins, files=model.config_file(None, dtype)
        )

    def cautions(self, output: Output) -> list[str]:
        if not any(entry.quantized for entry in output.entries):
            return []
        return [
            "transformers and vLLM do not load codes stored this way: for them, use --layout "
            "compressed-tensors, or --fake"
        ]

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
