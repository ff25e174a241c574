"""Makes quantized models in which one layer is harmed on purpose. The harms are verify's causes."""

from pathlib import Path

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from onnx import numpy_helper
from onnx_models import live, quantize
from tflite_models import Builder

import qtool

HARMS = ("outlier", "clipping", "unused-range", "changed")
RANGES = {"clipping": 1 / 8, "unused-range": 64}  # times the output's own
OUTLIER = 60  # times the layer's largest weight


def harmed_onnx(source, target, samples, name, harm, **options):
    """Quantize a float model, with this harm to the node of this name.

    An outlier is a filter of large weights in the float model, which is written again. A very low
    bias keeps it silent after the ReLU, so that it harms only through the weights' scale.
    """
    model = onnx.load(source)
    (node,) = (node for node in model.graph.node if node.name == name)
    if harm == "outlier":
        weights, bias = (_initializer(model, name) for name in node.input[1:])
        arrays = [numpy_helper.to_array(tensor).copy() for tensor in (weights, bias)]
        arrays[0][0] *= OUTLIER * np.abs(arrays[0]).max() / np.abs(arrays[0][0]).max()
        arrays[1][0] = -30 * np.linalg.norm(arrays[0][0])
        for tensor, array in zip((weights, bias), arrays, strict=True):
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        onnx.save(model, source)
    if harm in RANGES:
        clamps = (n for n in model.graph.node if n.op_type in ("Relu", "Clip"))
        output = next((n for n in clamps if n.input[0] == node.output[0]), node).output[0]
        seen = live(source, [output], samples)[output] * np.float32(RANGES[harm])
        ends = {"rmin": np.array(min(seen.min(), 0), "f4"), "rmax": np.array(seen.max())}
        options["extra_options"] = {
            "TensorQuantOverrides": {output: [ends], node.output[0]: [ends]}
        }
    quantize(source, target, samples, **options)
    if harm == "changed":
        model = onnx.load(target)
        tensor = _initializer(model, f"{node.input[1]}_quantized")
        tensor.CopyFrom(
            numpy_helper.from_array(_changed(numpy_helper.to_array(tensor)), tensor.name)
        )
        onnx.save(model, target)


def dump_with_one_scale(path, layer, samples, folder):
    """Write the NHWC dumps of a chip that gives all filters of one layer the first one's scale."""
    model, traced = onnx.load(path), qtool.trace(path, samples)
    nodes = dict(zip(traced, (n for n in model.graph.node if n.op_type != "Constant"), strict=True))
    scales = _initializer(model, nodes[layer].input[4])
    first = np.full(scales.dims, numpy_helper.to_array(scales)[0])
    scales.CopyFrom(numpy_helper.from_array(first, scales.name))
    onnx.save(model, f"{folder}.onnx")
    Path(folder).mkdir()
    tensors = live(f"{folder}.onnx", [node.output[0] for node in nodes.values()], samples)
    for number, array in enumerate(tensors.values()):
        np.moveaxis(array, 1, -1).tofile(f"{folder}/layer{number}.bin")


def _initializer(model, name):
    return next(tensor for tensor in model.graph.initializer if tensor.name == name)


def _changed(codes):
    """Every third weight loses its sign."""
    return np.where(np.arange(codes.size).reshape(codes.shape) % 3, codes, np.abs(codes))


def tflite_pair(rng, source, target, layer=None, harm=None, depth=4):
    """Write a float network of convolutions and its int8 form, and return samples for them."""
    b = Builder()
    x, channels = b.input((1, 8, 8, 3), "float32"), 3
    window = {"padding": "same", "stride_h": 1, "stride_w": 1, "fused_activation_function": "relu"}
    for number in range(depth):
        weights = rng.normal(0, np.sqrt(2 / 9 / channels), (8, 3, 3, channels))
        bias, channels = rng.normal(0, 0.1, 8), 8
        if (number, harm) == (layer, "outlier"):
            weights[0] *= OUTLIER
            bias[0] = -30 * np.linalg.norm(weights[0])
        constants = [b.constant(array, "float32") for array in (weights, bias)]
        x = b.layer("conv_2d", [x, *constants], b.tensor((1, 8, 8, 8), "float32"), **window)
    x = b.layer("reshape", [x, b.constant([1, 512])], b.tensor((1, 512), "float32"))
    weights = b.constant(rng.normal(0, 0.05, (10, 512)), "float32")
    b.layer("fully_connected", [x, weights, None], b.tensor((1, 10), "float32"))
    Path(source).write_bytes(b.build())
    samples = rng.normal(size=(8, 8, 8, 3)).astype(np.float32)
    quantize_tflite(source, target, samples, layer, harm)
    return samples


def quantize_tflite(source, target, samples, layer=None, harm=None):
    """Give each tensor of a float model int8 codes, with one scale from its range."""
    b = Builder()
    b.model = schema.ModelT.InitFromPackedBuf(Path(source).read_bytes())
    b.graph = b.model.subgraphs[0]
    seen = _ranges(source, samples, [*b.graph.inputs, *(op.outputs[0] for op in b.graph.operators)])

    def give(index, kind, scale, offset=0):
        tensor = b.graph.tensors[index]
        tensor.type, tensor.quantization = kind, schema.QuantizationParametersT()
        tensor.quantization.scale, tensor.quantization.zeroPoint = [float(scale)], [int(offset)]

    def give_range(index, lowest, highest):
        scale = (highest - lowest) / 255
        give(index, schema.TensorType.INT8, scale, np.rint(-128 - lowest / scale))

    give_range(b.graph.inputs[0], *seen[b.graph.inputs[0]])
    kinds = schema.BuiltinOperator
    for number, operator in enumerate(b.graph.operators):
        code, own = b.model.operatorCodes[operator.opcodeIndex], harm if number == layer else None
        kind, (x, *rest), (y,) = max(code.builtinCode, code.deprecatedBuiltinCode), *_ends(operator)
        give_range(y, *seen[y] * RANGES.get(own, 1))
        if kind in (kinds.RESHAPE, kinds.AVERAGE_POOL_2D):
            b.graph.tensors[y].quantization = b.graph.tensors[x].quantization
        elif kind == kinds.SOFTMAX:
            give(y, schema.TensorType.INT8, 1 / 256, -128)
        elif kind in (kinds.CONV_2D, kinds.FULLY_CONNECTED):
            weights, *bias = (b.model.buffers[b.graph.tensors[i].buffer] for i in rest if i >= 0)
            scale = np.abs(weights.data.view(np.float32)).max() / 127
            codes = np.rint(weights.data.view(np.float32) / scale).astype(np.int8)
            weights.data = (_changed(codes) if own == "changed" else codes).view(np.uint8)
            give(rest[0], schema.TensorType.INT8, scale)
            for buffer in bias:
                steps = buffer.data.view(np.float32) / (scale * b.scale(x))
                buffer.data = np.rint(steps).astype(np.int32).view(np.uint8)
                give(rest[1], schema.TensorType.INT32, scale * b.scale(x))
    Path(target).write_bytes(b.build())


def _ends(operator):
    return list(operator.inputs), list(operator.outputs)


def _ranges(path, samples, indices):
    interpreter = Interpreter(path, experimental_preserve_all_tensors=True)
    interpreter.allocate_tensors()
    seen = {index: [0] for index in indices}
    for sample in samples:
        interpreter.set_tensor(indices[0], sample[None])
        interpreter.invoke()
        for index, ends in seen.items():
            ends += [interpreter.get_tensor(index).min(), interpreter.get_tensor(index).max()]
    return {index: np.array([min(ends), max(ends)]) for index, ends in seen.items()}
