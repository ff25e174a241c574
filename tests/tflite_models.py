"""Builds TFLite models for tests, and runs them in TFLite Micro and in LiteRT."""

import re

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

RESOLVERS = {
    "litert-ref": OpResolverType.BUILTIN_REF,
    "litert-opt": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "xnnpack": OpResolverType.BUILTIN,
}
LIVE = ["tflite", *RESOLVERS]
OPTIONS = {
    "conv_2d": "Conv2D",
    "depthwise_conv_2d": "DepthwiseConv2D",
    "average_pool_2d": "Pool2D",
    "max_pool_2d": "Pool2D",
    "mean": "Reducer",
    "padv2": "PadV2",
    "sum": "Reducer",
    "reduce_max": "Reducer",
    "reduce_min": "Reducer",
    "reduce_all": "Reducer",
    "reduce_any": "Reducer",
    "batch_matmul": "BatchMatMul",
    "l2_normalization": "L2Norm",
    "svdf": "SVDF",
    "unidirectional_sequence_lstm": "UnidirectionalSequenceLSTM",
}
ENUMERATIONS = {
    "padding": schema.Padding,
    "fused_activation_function": schema.ActivationFunctionType,
}


def camel(name):
    return re.sub(r"_(.)", lambda found: found[1].upper(), name)


class Builder:
    """A model under construction. Tensors are known by their indices."""

    def __init__(self):
        self.model, self.graph = schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.operatorCodes, self.model.buffers = [], [schema.BufferT()]
        self.graph.tensors, self.graph.operators, self.graph.inputs = [], [], []

    def tensor(self, shape, dtype="int8", scale=None, offset=0, axis=0, name=None):
        tensor = schema.TensorT()
        tensor.shape = [int(n) for n in shape]
        tensor.name = f"t{len(self.graph.tensors)}" if name is None else name
        tensor.type = getattr(schema.TensorType, str(dtype).upper())
        if scale is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.ravel(np.float32(scale)).tolist()
            tensor.quantization.zeroPoint = [int(offset)] * np.size(scale)
            tensor.quantization.quantizedDimension = axis
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *args, **options):
        self.graph.inputs.append(self.tensor(*args, **options))
        return self.graph.inputs[-1]

    def constant(self, values, dtype="int32", *args, **options):
        values = np.asarray(values, "int8" if dtype == "int4" else dtype)
        index = self.tensor(values.shape, dtype, *args, **options)
        data = values.reshape(-1).view(np.uint8)
        if dtype == "int4":
            pairs = np.append(data, data[: data.size % 2] * 0).reshape(-1, 2) & 15
            data = pairs[:, 0] | pairs[:, 1] << 4
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT())
        self.model.buffers[-1].data = data
        return index

    def layer(self, operator, inputs, output, custom=False, **options):
        """Add an operator by its name in lower case, and return its output or list of outputs."""
        layer, code = schema.OperatorT(), schema.OperatorCodeT()
        layer.inputs = [-1 if i is None else i for i in inputs]
        layer.outputs = output if isinstance(output, list) else [output]
        kind = f"{OPTIONS.get(operator) or camel('_' + operator)}Options"
        if hasattr(schema, kind):
            layer.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
            layer.builtinOptions = getattr(schema, f"{kind}T")()
        for name, value in options.items():
            assert hasattr(layer.builtinOptions, camel(name)), name
            value = getattr(ENUMERATIONS[name], value.upper()) if name in ENUMERATIONS else value
            setattr(layer.builtinOptions, camel(name), value)
        code.builtinCode = getattr(schema.BuiltinOperator, "CUSTOM" if custom else operator.upper())
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.customCode = operator if custom else None
        layer.opcodeIndex = len(self.model.operatorCodes)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(layer)
        return output

    def shape(self, index):
        return tuple(self.graph.tensors[index].shape)

    def scale(self, index):
        return self.graph.tensors[index].quantization.scale[0]

    def dtype(self, index):
        names = {number: name for name, number in vars(schema.TensorType).items()}
        return names[self.graph.tensors[index].type].lower()

    def like(self, index, shape=None):
        """A new tensor with the type and parameters of another."""
        new = self.tensor(self.shape(index) if shape is None else shape, self.dtype(index))
        self.graph.tensors[new].quantization = self.graph.tensors[index].quantization
        return new

    def weighted(self, rng, operator, x, filters, taps=(3, 3), **options):
        """A layer with random weights, and an output scale at which few codes saturate.

        Beside the schema's options it takes `bias` (a type, or None), `weights` (a type),
        `per_channel`, `groups` and `offset`.
        """
        dtype, shape = self.dtype(x), self.shape(x)
        bias = options.pop("bias", "int32" if dtype == "int8" else "int64")
        offset = options.pop("offset", int(rng.integers(-40, 40)) * (dtype == "int8"))
        kind, per_channel = options.pop("weights", "int8"), options.pop("per_channel", True)
        stored, axis = (filters, *taps, shape[-1] // options.pop("groups", 1)), 0
        if operator == "fully_connected":
            stored = filters, shape[-1]
            rows = shape[:-1] if options.get("keep_num_dims") else [np.prod(shape[:-1], dtype=int)]
            result = *rows, filters
        else:
            options = {"padding": "same", "stride_h": 1, "stride_w": 1} | options
            lengths = [
                window_outputs(operator, options, *along)
                for along in zip("hw", shape[1:3], taps, strict=True)
            ]
            result = shape[0], *lengths, filters
        if operator == "depthwise_conv_2d":
            stored, axis, options["depth_multiplier"] = (1, *taps, filters), 3, filters // shape[-1]
        top = 7 if kind == "int4" else 127
        scales = np.float32(rng.uniform(0.5, 1, filters if per_channel else 1) / top)
        codes = rng.integers(-top, top + 1, stored)
        if dtype == "uint8":
            scales, bias, offset = scales[:1], bias and "int32", int(rng.integers(90, 170))
            weights = self.constant(codes + 128, dtype, scales, rng.integers(110, 146))
        else:
            weights = self.constant(codes, kind, scales, axis=axis)
        terms = np.prod(stored) // filters
        biases = rng.integers(-1, 2, filters) * rng.integers(
            np.iinfo(dtype).max * top, size=filters
        )
        inputs = [x, weights, bias and self.constant(biases, bias, self.scale(x) * scales)]
        if operator == "transpose_conv":
            inputs = [self.constant(result), weights, x, *filter(None, inputs[2:])]
        if operator == "depthwise_conv_2d" and not bias:
            inputs.pop()  # runtimes take no -1 here
        scale = self.scale(x) * np.sqrt(terms) * rng.uniform(0.4, 0.6)
        return self.layer(operator, inputs, self.tensor(result, dtype, scale, offset), **options)

    def build(self, outputs=None):
        """The file's bytes. By default, the last layer gives the output."""
        self.graph.outputs = outputs or list(self.graph.operators[-1].outputs)
        return packed(self.model)


def window_outputs(operator, options, letter, inputs, taps):
    stride, same = options[f"stride_{letter}"], options["padding"] == "same"
    span = (taps - 1) * options.get(f"dilation_{letter}_factor", 1) + 1
    if operator == "transpose_conv":
        return inputs * stride if same else (inputs - 1) * stride + span
    return (inputs - (1 if same else span)) // stride + 1


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def small_resnet(rng):
    """A model with each common kind of layer. Its input is int8 [1, 8, 8, 3]."""
    b = Builder()
    x = b.input((1, 8, 8, 3), "int8", 0.02, -7, name="image")
    first = b.weighted(rng, "conv_2d", x, 8, fused_activation_function="relu")
    x = b.weighted(rng, "depthwise_conv_2d", first, 8)
    x = b.weighted(rng, "conv_2d", x, 8, (1, 1))
    x = b.layer("add", [first, x], b.tensor((1, 8, 8, 8), "int8", b.scale(x) * 0.9, 5))
    pool = {"filter_height": 4, "filter_width": 4, "stride_h": 4, "stride_w": 4}
    x = b.layer("average_pool_2d", [x], b.like(x, (1, 2, 2, 8)), padding="valid", **pool)
    x = b.layer("reshape", [x, b.constant([-1, 32])], b.like(x, (1, 32)))
    x = b.weighted(rng, "fully_connected", x, 10, per_channel=False)
    b.layer("softmax", [x], b.tensor((1, 10), "int8", 1 / 256, -128, name="scores"), beta=1.0)
    return b.build()


def with_a_delay_line(rng):
    """A streaming model, which keeps its last two inputs [1, 1, 4] in a resource variable."""
    b = Builder()
    main, b.graph = b.graph, schema.SubGraphT()
    b.model.subgraphs.append(b.graph)
    b.graph.tensors, b.graph.operators, b.graph.inputs, b.graph.outputs = [], [], [], []
    handle = b.layer("var_handle", [], b.tensor([], "resource"), shared_name="line")
    b.layer("assign_variable", [handle, b.constant(np.full((1, 2, 4), 9), "int8", 0.5, 9)], [])
    b.graph = main
    x = b.input((1, 1, 4), "int8", 0.5, 9)
    b.layer("call_once", [], [], init_subgraph_index=1)
    handle = b.layer("var_handle", [], b.tensor([], "resource"), shared_name="line")
    line = b.layer("read_variable", [handle], b.like(x, (1, 2, 4)))
    line = b.layer("concatenation", [line, x], b.like(x, (1, 3, 4)), axis=1)
    parts = [b.like(x, (1, n, 4)) for n in (1, 2)]
    b.layer("split_v", [line, b.constant([1, -1]), b.constant(1)], parts, num_splits=2)
    b.layer("assign_variable", [handle, parts[1]], [])
    b.weighted(rng, "fully_connected", line, 5, per_channel=False)
    return b.build()


class Live:
    """A real runtime, which keeps each operator's output."""

    def __init__(self, content, runtime):
        model = schema.ModelT.InitFromPackedBuf(content)
        graph = model.subgraphs[0]
        outputs = [int(i) for op in graph.operators if op.outputs is not None for i in op.outputs]
        self.kept = [i for i in outputs if graph.tensors[i].type != schema.TensorType.RESOURCE]
        self.inputs, self.micro = list(graph.inputs), runtime == "tflite"
        if self.micro:
            from tflite_micro.python.tflite_micro import runtime as micro

            values = sum(int(np.prod(t.shape)) for t in graph.tensors if t.shape is not None)
            self.interpreter = micro.Interpreter.from_bytes(
                content,
                arena_size=2**18 + 16 * values,
                intrepreter_config=micro.InterpreterConfig.kPreserveAllTensors,
            )
        else:
            graph.outputs = self.kept  # XNNPACK shows nothing else
            self.interpreter = Interpreter(
                model_content=packed(model),
                experimental_op_resolver_type=RESOLVERS[runtime],
                num_threads=1,
            )
            self.interpreter.allocate_tensors()

    def __call__(self, *inputs):
        """The output of each operator, for one example."""
        for position, (index, array) in enumerate(zip(self.inputs, inputs, strict=True)):
            if self.micro:
                self.interpreter.set_input(array, position)
            else:
                self.interpreter.set_tensor(index, array)
        self.interpreter.invoke()
        return [self.tensor(index) for index in self.kept]

    def tensor(self, index):
        if self.micro:
            return self.interpreter.GetTensor(index, 0)["tensor_data"].copy()
        return self.interpreter.get_tensor(index)
