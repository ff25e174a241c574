"""Runs ONNX models, and parts of them, in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import onnxruntime
from onnx import helper, numpy_helper

from qtool.formats.graph_file import GraphInput
from qtool.formats.onnx.container import OnnxInput
from qtool.formats.onnx.model import NUMBERS, OnnxNode, require_static
from qtool.graph.model import Value
from qtool.graph.verify.runner import Part, Program, Runner
from qtool.types.dtype import NDArray

FATAL_ONLY = 4  # its log would repeat each exception
SEPARATE_INITIALIZERS = 4  # from this IR version on, constants need not be among the inputs


class OnnxRunner(Runner):
    name = f"ONNX Runtime {onnxruntime.__version__}"
    channels_first = True
    source: OnnxInput

    def __init__(self, source: GraphInput) -> None:
        super().__init__(source)
        require_static(source.model)

    def whole(self) -> Program:
        return self._program(self._session(self._file()), self.source.model.inputs)

    def part(self, part: Part) -> Program:
        constants = [
            numpy_helper.from_array(part.array_of(value), value.name)
            for value in part.values
            if value.data is not None
        ]
        ends = (list(map(_described, values)) for values in (part.inputs, part.outputs))
        nodes, whole = [cast(OnnxNode, node).proto for node in part.nodes], self.source.file.proto
        with self.refusals():
            model = helper.make_model(
                helper.make_graph(nodes, "part", *ends, constants),
                opset_imports=whole.opset_import,
                functions=whole.functions,
                ir_version=max(whole.ir_version, SEPARATE_INITIALIZERS),
            ).SerializeToString()
        return self._program(self._session(model), part.inputs)

    def save_simplified(self, path: str) -> bool:
        """Save the model with its batch normalisation folded in, as quant_pre_process does."""
        basic = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        self._session(self._file(), graph_optimization_level=basic, optimized_model_filepath=path)
        return True

    def _file(self) -> str | bytes:
        file = self.source.input_file
        return str(file.path) if self.source.file.external else file.read(0, file.size)

    def _session(self, model: str | bytes, **settings: object) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, FATAL_ONLY
        for name, setting in settings.items():
            setattr(options, name, setting)
        with self.refusals():
            providers = ["CPUExecutionProvider"]
            return onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)

    def _program(self, session: Any, inputs: Sequence[Value]) -> Program:
        def run(arrays: Sequence[NDArray]) -> Sequence[NDArray]:
            feeds = {value.name: array for value, array in zip(inputs, arrays, strict=True)}
            with self.refusals():
                return list(session.run(None, feeds))

        return run


def _described(value: Value) -> Any:
    if value.unreadable:
        return helper.make_tensor_value_info(value.name, NUMBERS["float32"], None)
    shape = [None if length < 0 else length for length in value.shape]
    return helper.make_tensor_value_info(value.name, NUMBERS[value.type_name], shape)
