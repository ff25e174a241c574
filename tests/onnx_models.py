"""Builds float ONNX networks, has ONNX Runtime's tool quantize them, and runs them there."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization

TYPES = {"int8": quantization.QuantType.QInt8, "uint8": quantization.QuantType.QUInt8}


class Network:
    """A float model under construction. A node has the name of its output, and the input is x."""

    def __init__(self, rng, *shape, opset=17):
        self.rng, self.shape, self.opset = rng, shape, opset
        self.nodes, self.constants = [], {}

    def constant(self, values, dtype=np.float32):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(values, dtype)
        return name

    def random(self, *shape, terms=2):
        return self.constant(self.rng.normal(0, np.sqrt(2 / terms), shape))

    def node(self, operator, *inputs, **attributes):
        name = f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def conv(self, x, filters, depth, *taps, **attributes):
        """By default, the padding keeps the image's size."""
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [n // 2 for n in taps] * 2)
        weights = self.random(filters, depth, *taps, terms=depth * np.prod(taps))
        return self.node("Conv", x, weights, self.random(filters, terms=50), **attributes)

    def relu6(self, x):
        return self.node("Clip", x, self.constant(0), self.constant(6))

    def dense(self, x, outputs, inputs):
        weights = self.random(outputs, inputs, terms=inputs)
        return self.node("Gemm", x, weights, self.random(outputs, terms=50), transB=1)

    def classifier(self, x, channels, classes=10):
        return self.dense(
            self.node("Flatten", self.node("GlobalAveragePool", x)), classes, channels
        )

    def samples(self, count):
        """Noise, with another brightness in each sample's channels."""
        brightness = self.rng.normal(size=(count, *self.shape[:1], *[1] * (len(self.shape) - 1)))
        return (self.rng.normal(size=(count, *self.shape)) + brightness).astype(np.float32)

    def save(self, path):
        """The last node gives the output."""
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", *self.shape])
        y = helper.make_tensor_value_info(self.nodes[-1].name, onnx.TensorProto.FLOAT, None)
        constants = [numpy_helper.from_array(array, n) for n, array in self.constants.items()]
        graph = helper.make_graph(self.nodes, "test", [x], [y], constants)
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        onnx.save(onnx.shape_inference.infer_shapes(model), path)


def resnet(rng):
    n = Network(rng, 3, 18, 15)
    x = n.node("Relu", n.conv("x", 8, 3, 5, 5, strides=[2, 2]))
    x = n.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = n.conv(n.node("Relu", n.conv(x, 8, 8, 3, 3)), 8, 8, 3, 3)
    n.classifier(n.node("Relu", n.node("Add", y, x)), 8)
    return n


def mobilenet(rng, side=16, stem=8, blocks=((1, 8, 1, 1), (3, 12, 2, 2)), last=24, classes=10):
    """A MobileNetV2. Each of `blocks` has an expansion, filters, repeats and a stride."""
    n, channels = Network(rng, 3, side, side), stem
    x = n.relu6(n.conv("x", stem, 3, 3, 3, strides=[2, 2]))
    for expansion, filters, repeats, first_stride in blocks:
        for stride in [first_stride] + [1] * (repeats - 1):
            wide = channels * expansion
            y = n.relu6(n.conv(x, wide, channels, 1, 1)) if expansion > 1 else x
            y = n.relu6(n.conv(y, wide, 1, 3, 3, group=wide, strides=[stride] * 2))
            y = n.conv(y, filters, wide, 1, 1)
            x = n.node("Add", x, y) if stride == 1 and channels == filters else y
            channels = filters
    n.classifier(n.relu6(n.conv(x, last, channels, 1, 1)), last, classes)
    return n


def inception(rng):
    """Two branches have equal shapes. Its gate and its constants broadcast."""
    n = Network(rng, 4, 9, 11)
    branches = [n.node("LeakyRelu", n.conv("x", 3, 4, 1, 1), alpha=0.1) for _ in range(2)]
    branches.append(n.conv("x", 4, 2, 3, 2, group=2, dilations=[2, 1], pads=[1, 0, 3, 1]))
    x = n.node("Concat", *branches, axis=1)
    gate = n.node("Sigmoid", n.conv(n.node("GlobalAveragePool", x), 10, 10, 1, 1))
    x = n.node("Add", n.random(10, 1, 1), n.node("Mul", gate, x))
    x = n.node("AveragePool", x, kernel_shape=[3, 2], strides=[2, 1], pads=[1, 1, 1, 0])
    x = n.node("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
    x = n.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    n.node("Softmax", n.conv(x, 5, 10, 2, 2, auto_pad="SAME_LOWER"), axis=1)
    return n


def audio(rng):
    """Its images have one row, and it computes a shape as PyTorch exports that."""
    n = Network(rng, 5, 30)
    x = n.node("Relu", n.conv("x", 8, 5, 4, strides=[2], auto_pad="SAME_UPPER"))
    x = n.node("MaxPool", n.conv(x, 6, 8, 3, dilations=[2]), kernel_shape=[2], strides=[2])
    x = n.node("MatMul", x, n.random(6, 4, terms=6))
    count = n.node("Gather", n.node("Shape", x), n.constant([0], np.int64))
    x = n.node("Reshape", x, n.node("Concat", count, n.constant([-1], np.int64), axis=0))
    n.node("Softmax", n.node("Add", n.node("MatMul", x, n.random(24, 7, terms=96)), n.random(7)))
    return n


def attention(rng):
    n = Network(rng, 6, 8)
    query, key, value = (n.node("MatMul", "x", n.random(8, 8, terms=32)) for _ in range(3))
    scores = n.node("MatMul", query, n.node("Transpose", key, perm=[0, 2, 1]))
    x = n.node("Add", "x", n.node("MatMul", n.node("Softmax", scores), value))
    n.dense(n.node("Flatten", x), 5, 48)
    return n


NETWORKS = [resnet, mobilenet, inception, audio, attention]


def quantize(source, target, samples, form="QDQ", codes="uint8", weights="int8", **options):
    feeds = ({"x": sample[None]} for sample in samples)

    class Samples(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    types = {"activation_type": TYPES[codes], "weight_type": TYPES[weights]}
    form = quantization.QuantFormat[form]
    quantization.quantize_static(source, target, Samples(), form, **types, **options)


def live(path, names, samples, level="ORT_ENABLE_ALL"):
    """These tensors as ONNX Runtime computes them for each sample, joined along the first axis."""
    model, options = onnx.load(path), onnxruntime.SessionOptions()
    outputs = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in outputs)
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.qdqisint8allowed", "1")
    if any(tensor.data_type == onnx.TensorProto.UINT8 for tensor in model.graph.initializer):
        options.add_session_config_entry("session.x64quantprecision", "1")  # no 16-bit saturation
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    (x,) = session.get_inputs()
    runs = [session.run(names, {x.name: sample[None]}) for sample in samples]
    return dict(zip(names, map(np.concatenate, zip(*runs, strict=True)), strict=True))
