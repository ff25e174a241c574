"""An `.onnx` file and its external data. Large tensors stay on the disk until they are read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper
from onnx.checker import ValidationError

from qtool.arrays import Memory, Reader
from qtool.errors import InputError
from qtool.formats import limits
from qtool.storage.disk import Region, descriptor_share
from qtool.storage.input_file import InputFile
from qtool.types import table as dtypes
from qtool.types.dtype import DType

LARGE = 4096  # bytes of a tensor that is not read with the graph
_ROWS = {row.name.replace("_", "").upper(): row for row in dtypes.ELEMENT_TYPES}
_ROWS |= {"FLOAT": dtypes.FLOAT32, "DOUBLE": dtypes.FLOAT64}
_ROWS |= {"FLOAT4E2M1": dtypes.E2M1, "FLOAT8E8M0": dtypes.E8M0}
DTYPES: dict[int, DType] = {
    n: _ROWS[name] for name, n in TensorProto.DataType.items() if name in _ROWS
}


def type_name(number: int) -> str:
    """Return qtool's name for one of ONNX's element types, or else ONNX's own."""
    known = {n: name.lower() for name, n in TensorProto.DataType.items()}
    return DTYPES[number].name if number in DTYPES else known.get(number, f"type {number}")


class ModelFile:
    """`proto` is the model without its large tensors' bytes, which `reader` finds."""

    def __init__(self, file: InputFile) -> None:
        self.file, self.proto = file, ModelProto()
        self.external: dict[Path, InputFile] = {}
        with self.checked():
            _merge(self.proto, file, 0, file.size)
            if not (self.proto.HasField("graph") and self.proto.opset_import):
                raise ValueError("it lacks its graph or its operator sets")
        graph = self.proto.graph
        self.tensors = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.output:
                for attribute in node.attribute:
                    if attribute.name == "value":
                        self.tensors[node.output[0]] = attribute.t

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Turn what the libraries raise for a damaged model into one error."""
        try:
            yield
        except (DecodeError, ValidationError, ValueError, LookupError, TypeError) as error:
            reason = str(error).partition("\n")[0]
            damaged = InputError(
                f"{self.file.label} is a damaged ONNX model: {reason}. Copy or export it again"
            )
            damaged.located = True
            raise damaged from error

    def reader(self, name: str) -> Reader:
        """Return one of `tensors`, whose type is among `DTYPES`."""
        tensor = self.tensors[name]
        dtype, shape = DTYPES[tensor.data_type], limits.checked_shape([*tensor.dims], repr(name))
        if tensor.data_location != TensorProto.EXTERNAL:
            stored = numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
            return Memory(dtype, shape, np.frombuffer(stored, dtype.storage))
        file, offset, length = self._place(name)
        region = Region(dtype, shape, file, offset)
        if offset < 0 or length not in (None, region.nbytes):
            raise ValueError(f"tensor {name!r} does not have the {region.nbytes:,} bytes it needs")
        file.require(offset + region.nbytes)
        return region

    def pieces(self, name: str) -> Iterator[bytes]:
        """Yield the bytes of one of `tensors`, whatever its type."""
        if self.tensors[name].data_location == TensorProto.EXTERNAL:
            file, offset, length = self._place(name)
            yield from file.pieces(offset, file.size if length is None else offset + length)
        else:
            yield self.tensors[name].SerializeToString()

    def _place(self, name: str) -> tuple[InputFile, int, int | None]:
        """Return the file, offset and length of a tensor's bytes. No location means this file."""
        keys = {entry.key: entry.value for entry in self.tensors[name].external_data}
        file = self._beside(keys["location"], name) if keys.get("location") else self.file
        return file, int(keys.get("offset", 0)), int(keys["length"]) if "length" in keys else None

    def _beside(self, location: str, name: str) -> InputFile:
        """Open external data. A cache's links lead to the folder where the model's link leads."""
        model, says = self.file.path, f"{self.file.label} keeps {name!r} in {location!r}"
        if model is None or not model.is_file():
            raise InputError(f"{says}, which a pipe cannot lead to: name the model's file")
        path = (model.parent / location).resolve()
        if not {model.parent.resolve(), model.resolve().parent} & set(path.parents):
            raise InputError(
                f"{says}, outside its folder, which qtool does not read: save the model again "
                "with its external data beside it"
            )
        if path not in self.external:
            if not path.is_file():
                raise InputError(f"{says}, and there is no such file: copy it beside the model")
            self.external[path] = InputFile(str(path), None)
            if len(self.external) > descriptor_share():
                self.external[path].release()
        return self.external[path]


def _merge(message: Message, file: InputFile, start: int, stop: int) -> None:
    """Parse a message a field at a time, and note where large initializers have their bytes.

    The library can only parse a whole file, which takes twice the file's size in memory.
    """
    while start < stop:
        number, body, end = _field_at(file, start)
        if end > stop:
            raise ValueError("a part of it lies outside the file")
        large = message.DESCRIPTOR.fields_by_number.get(number) if end - body > LARGE else None
        match message, large and large.name:
            case ModelProto() as model, "graph":
                _merge(model.graph, file, body, end)
            case GraphProto() as graph, "initializer":
                _merge(graph.initializer.add(), file, body, end)
            case TensorProto() as tensor, "raw_data":
                tensor.data_location = TensorProto.EXTERNAL
                tensor.external_data.add(key="offset", value=str(body))
                tensor.external_data.add(key="length", value=str(end - body))
            case _:
                message.MergeFromString(file.read(start, end - start))
        start = end


def _field_at(file: InputFile, start: int) -> tuple[int, int, int]:
    """Return a protobuf field's number, and where its contents start and end."""
    key, body = _varint_at(file, start)
    number, wire_type = divmod(key, 8)
    if wire_type in (1, 5):  # these have 64 and 32 bits
        return number, body, body + (8 if wire_type == 1 else 4)
    value, after = _varint_at(file, body)
    return (number, after, after + value) if wire_type == 2 else (number, body, after)


def _varint_at(file: InputFile, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(file.peek(start, 10)):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, start + count + 1
    raise ValueError("a part of it lies outside the file")
