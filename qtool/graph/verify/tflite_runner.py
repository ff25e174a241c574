"""Runs TFLite models, and parts of them, in LiteRT."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from importlib.metadata import version
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from qtool.errors import InputError
from qtool.formats.graph_file import GraphInput
from qtool.graph.verify.runner import Part, Program, Runner
from qtool.types.dtype import NDArray


class TfliteRunner(Runner):
    name = f"LiteRT {version('ai-edge-litert')}"

    def __init__(self, source: GraphInput) -> None:
        super().__init__(source)
        graph = source.model
        has_variables = any(value.is_variable for value in graph.values)
        if has_variables or any(node.operator == "var_handle" for node in graph.nodes):
            raise InputError("it keeps a state between inputs, which verify does not follow")
        if graph.others and any(n.operator in ("if", "while") for n in graph.nodes):
            raise InputError("it has control flow, which verify does not follow")
        self._content = source.input_file.read(0, source.input_file.size)
        with self.refusals(), _without_greeting():
            self._loaded(self._content)
        self._model = schema.ModelT.InitFromPackedBuf(self._content)

    def whole(self) -> Program:
        return self._program(self._content)

    def part(self, part: Part) -> Program:
        model, graph, whole = schema.ModelT(), schema.SubGraphT(), self._model.subgraphs[0]
        model.version, model.operatorCodes = self._model.version, self._model.operatorCodes
        model.subgraphs, model.buffers = [graph], [schema.BufferT()]
        graph.tensors, graph.operators, numbers = [], [], {}
        for value in part.values:
            numbers[value], tensor = len(graph.tensors), copy(whole.tensors[value.index])
            graph.tensors.append(tensor)
            tensor.buffer = 0
            if value.data is not None:
                tensor.buffer, buffer = len(model.buffers), schema.BufferT()
                buffer.data = part.constants.get(value, value.data).ravel().view(np.uint8)
                model.buffers.append(buffer)
        for node in part.nodes:
            operator = copy(whole.operators[node.index])
            operator.inputs = [numbers[value] if value else -1 for value in node.inputs]
            operator.outputs, operator.intermediates = [numbers[v] for v in node.outputs], None
            graph.operators.append(operator)
        graph.inputs, graph.outputs = ([numbers[v] for v in end] for end in part[1:3])
        builder = flatbuffers.Builder(sum(b.data.size for b in model.buffers[1:]) + (1 << 16))
        builder.Finish(model.Pack(builder), b"TFL3")
        return self._program(bytes(builder.Output()))

    def _program(self, content: bytes) -> Program:
        own = threading.local()  # an interpreter serves one thread

        def run(arrays: Sequence[NDArray]) -> Sequence[NDArray]:
            with self.refusals():
                if not hasattr(own, "loaded"):
                    own.loaded = self._loaded(content)
                interpreter, inputs, outputs = own.loaded
                for number, array in zip(inputs, arrays, strict=True):
                    interpreter.set_tensor(number, array)
                interpreter.invoke()
                return list(map(interpreter.get_tensor, outputs))

        return run

    @staticmethod
    def _loaded(content: bytes) -> tuple[Any, list[int], list[int]]:
        """Return an interpreter, and the numbers of its input and output tensors."""
        interpreter = Interpreter(model_content=content, num_threads=1)
        interpreter.allocate_tensors()
        inputs = [each["index"] for each in interpreter.get_input_details()]
        return interpreter, inputs, [each["index"] for each in interpreter.get_output_details()]


@contextmanager
def _without_greeting() -> Iterator[None]:
    """LiteRT's first interpreter writes a line to standard error, which no setting stops."""
    kept = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
