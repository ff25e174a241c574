"""An ONNX model as a container of its constants, each with the scales that its readers apply."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from qtool.arrays import Entry, Memory, Reader, Shifted
from qtool.formats.base import FileInput, Opaque
from qtool.formats.graph_file import GraphInput, StoredGraph
from qtool.formats.onnx.file import DTYPES, ModelFile, type_name
from qtool.formats.onnx.model import stored_graph
from qtool.formats.onnx.operations import Operand, Operation, attributes, operations
from qtool.storage.disk import Region
from qtool.storage.input_file import InputFile
from qtool.types.grid import PER_TENSOR, Granularity
from qtool.types.table import FLOAT32, INT32, SCALE_TYPES, UINT4, UINT8, offset_dtype


class OnnxInput(GraphInput):
    def __init__(self, file: InputFile) -> None:
        FileInput.__init__(self, file, ".onnx", container=True)
        self.file = ModelFile(file)
        try:
            with self.file.checked():
                self._find_entries()
        except BaseException:
            self.close()
            raise
        self.identities |= {data.identity for data in self.file.external.values()}

    @cached_property
    def model(self) -> StoredGraph:  # type: ignore[override]
        """The graph with its shapes, which only some commands need."""
        with self.file.checked():
            return stored_graph(self.file, self._operations, self._readers)

    def opaque(self, name: str) -> Opaque:
        if name in self._sparse:
            return Opaque(self.others[name], [self._sparse[name].SerializeToString()])
        shape = list(self.file.tensors[name].dims)
        return Opaque(f"{self.others[name]} {shape}", self.file.pieces(name))

    def missing_from(self, suffix: str) -> list[str]:
        return ["its operators", *FileInput.missing_from(self, suffix)]

    def paths(self) -> list[str]:
        return [*super().paths(), *map(str, self.file.external)]

    def finish(self) -> None:
        super().finish()
        for data in self.file.external.values():
            data.check_unchanged()

    def close(self) -> None:
        super().close()
        for data in self.file.external.values():
            data.close()

    def _find_entries(self) -> None:
        graph, tensors = self.file.proto.graph, self.file.tensors
        self._operations = operations(graph)
        self._readers = {
            n: self.file.reader(n) for n, t in tensors.items() if t.data_type in DTYPES
        }
        self._sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        self.others = dict.fromkeys(self._sparse, "sparse data") | {
            name: f"{type_name(tensor.data_type)} data"
            for name, tensor in tensors.items()
            if name not in self._readers
        }
        self.entries = {name: Entry(name, reader) for name, reader in self._readers.items()}
        attached, parameters = set[str](), set[str]()
        for operation in reversed(self._operations):  # so that the first reader's scales stay
            for operand in (*operation.inputs, *operation.outputs):
                names = set(filter(None, (operand.name, operand.scale, operand.offset)))
                parameters |= {operand.scale, operand.offset}
                if operand.scale and names <= self._readers.keys() and self._attach(operand):
                    attached |= names - {operand.name}
            attached |= self._attach_implied(operation)
        self.entries = {name: e for name, e in self.entries.items() if name not in attached}
        reason = "a scale or zero point of what the model computes"
        self.reserved = {name: reason for name in self.entries if name in parameters}

    def _attach(self, operand: Operand) -> bool:
        """Give a constant the parameters with which it is read, if its type can hold codes."""
        values, scale = self._readers[operand.name], self._readers[operand.scale]
        offset = self._readers.get(operand.offset)
        is_shifted_float = not values.dtype.is_integer and offset and offset.values().any()
        if not values.dtype.quantized or is_shifted_float:
            return False
        granularity = PER_TENSOR
        if operand.block_size:
            granularity = Granularity(None, operand.block_size, operand.axis % len(values.shape))
        elif scale.size > 1:
            granularity = Granularity(axis=range(len(values.shape))[operand.axis])
        self._set(operand.name, values, granularity, scale, offset)
        return True

    def _attach_implied(self, operation: Operation) -> set[str]:
        """Give scales to constants that have none beside them. Return the tensors that it used."""
        names = [*(operand.name for operand in operation.inputs), "", "", ""]
        if operation.stated.op_type == "MatMulNBits":
            return self._attach_nbits(attributes(operation.stated), *names[1:4])
        bias, scales = self._readers.get(names[2]), [o.scale for o in operation.inputs[:2]]
        is_qoperator = operation.stated is not operation.proto
        if is_qoperator and bias and bias.dtype is INT32 and {*scales} <= self._readers.keys():
            first, second = (self._readers[name].values() for name in scales)
            scale = Memory.of(first * second, FLOAT32)
            along = Granularity(axis=len(bias.shape) - 1) if scale.size > 1 else PER_TENSOR
            self._set(names[2], bias, along, scale, None)
        return set()

    def _attach_nbits(self, sizes: dict[str, int], name: str, scale: str, offset: str) -> set[str]:
        """MatMulNBits stores 4-bit [N, K] as bytes, with a scale for each block of a row."""
        used, (rows, width, block) = {scale, offset} - {""}, map(sizes.__getitem__, NBITS_SIZES)
        if sizes.get("bits", 4) != 4 or width % block or not {name, *used} <= self._readers.keys():
            return set()
        offsets = Memory.of(8, UINT8)
        if offset:
            if self._readers[offset].dtype is not UINT8:
                return set()
            padded = _as_nibbles(self._readers[offset], rows).values()
            offsets = Memory.of(padded[:, : width // block], UINT8)
        values = _as_nibbles(self._readers[name], rows)
        self._set(name, values, Granularity(None, block, 1), self._readers[scale], offsets)
        return used

    def _set(
        self, name: str, values: Reader, along: Granularity, scale: Reader, offset: Reader | None
    ) -> None:
        shape, wide = along.scale_shape(values.shape), offset_dtype(values.dtype)
        if scale.size != np.prod(shape) or (offset and offset.size not in (1, scale.size)):
            raise ValueError(f"tensor {name!r} is {list(values.shape)}, with {scale.size} scales")
        if scale.dtype not in SCALE_TYPES:
            scale = Memory.of(scale.values(), FLOAT32)
        parameters: dict[str, Reader] = {"scale": Shifted(scale, shape, 0)}
        if values.dtype.is_integer:
            if not offset or offset.dtype is not wide:
                offset = Memory.of(offset.values() if offset else 0, wide)
            parameters["offset"] = Shifted(offset, shape if offset.size > 1 else (), 0)
        self.entries[name] = Entry(name, values, along, parameters)


NBITS_SIZES = ("N", "K", "block_size")


def _as_nibbles(stored: Reader, rows: int) -> Reader:
    shape = rows, 2 * stored.nbytes // rows
    if isinstance(stored, Region):
        return Region(UINT4, shape, stored.file, stored.offset)
    return Memory(UINT4, shape, stored.chunk(0, stored.size))
