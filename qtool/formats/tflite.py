"""TFLite models, read only. Their constants are tensors, and `qtool trace` runs their layers."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from qtool.arrays import Entry
from qtool.errors import InputError
from qtool.formats.base import FileInput, Input, Opaque, Output, ReadOptions, Writers
from qtool.formats.tflite_model import Layer, Value, parse
from qtool.storage.input_file import InputFile


class TfliteInput(FileInput):
    """The whole file is held in memory, since the schema library reads from there."""

    def __init__(self, file: InputFile) -> None:
        super().__init__(file, ".tflite", container=True)
        self.model = parse(bytes(file.read(0, file.size)), file.label)
        self._by_name = {value.name: value for value in self.model.values}
        constants = [value for value in self.model.values if value.data is not None]
        self.others = {value.name: value.unreadable for value in constants if value.unreadable}
        self.entries = {
            v.name: Entry(v.name, v.constant(), v.entry(v.name).granularity, v.parameters())
            for v in constants
            if not v.unreadable
        }

    def pick(self, name: str) -> None:
        if name in self._by_name and self._by_name[name].data is None:
            raise InputError(
                f"{self.label} stores no values for {name!r}, which depends on the model's input: "
                "qtool trace computes every layer"
            )
        super().pick(name)

    def opaque(self, name: str) -> Opaque:
        value = self._by_name[name]
        pieces = [] if value.data is None else [value.data.tobytes()]
        return Opaque(f"{value.unreadable} {list(value.shape)}", pieces)

    def described_model(self) -> dict[str, Any]:
        return {
            "inputs": list(map(_described_value, self.model.inputs)),
            "outputs": [value.name for value in self.model.outputs],
            "operators": list(map(_described_layer, self.model.layers)),
            "other_graphs": self.model.other_graphs,
        }

    def missing_from(self, suffix: str) -> list[str]:
        graphs = ["the tensors of its other graphs"] * bool(self.model.other_graphs)
        return ["its operators", *graphs, *super().missing_from(suffix)]


def _described_layer(layer: Layer) -> dict[str, Any]:
    return {
        "name": layer.name,
        "operator": layer.operator,
        "inputs": [value and value.name for value in layer.inputs],
        "outputs": list(map(_described_value, layer.outputs)),
        "options": dict(layer.options),
    }


def _described_value(value: Value) -> dict[str, Any]:
    scale, offset = value.scales.tolist(), value.offsets.tolist()
    return {
        "name": value.name,
        "shape": list(value.shape),
        "dtype": value.type_name,
        "scale": scale[0] if len(scale) == 1 else scale or None,
        "offset": offset[0] if len(offset) == 1 else offset or None,
    }


def read(file: InputFile, options: ReadOptions) -> Input:
    return TfliteInput(file)


def check(output: Output) -> None:
    raise InputError(
        f"{output.target}: qtool reads TFLite models, and does not write them: name a .npz, "
        ".safetensors or .h5 file with -o"
    )


def write(output: Output) -> AbstractContextManager[Writers]:
    raise AssertionError("`check` refuses every output")
