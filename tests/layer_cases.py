"""For each operator, seeded models of one layer, with inputs that tell the runtimes' rules apart.

A maker adds its layer to a Builder. It returns its inputs, or None to have random ones.
"""

import zlib

import numpy as np
from tflite_models import Builder, window_outputs

ACTIVATIONS = ["none", "none", "relu", "relu6", "relu_n1_to_1"]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def lengths(rng, *most):
    return [int(rng.integers(1, n + 1)) for n in most]


def parameters(rng, dtype, least=2.0, most=16.0):
    """A scale whose codes reach about this far, and an offset. Round scales make ties."""
    reach = np.exp(rng.uniform(np.log(least), np.log(most)))
    if rng.random() < 0.3:
        reach = 2 ** np.round(np.log2(reach))
    limits = np.iinfo(dtype)
    offset = 0 if dtype == "int16" else int(rng.integers(limits.min, limits.max + 1))
    return dtype, reach / 2 ** (limits.bits - 1), offset


def all_codes(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def weighted(b, rng, operator, dtype):
    x = b.input(
        lengths(rng, 2, 11, 11, 9) if rng.random() < 0.5 else (1, 9, 8, 4),
        *parameters(rng, dtype, 1, 4),
    )
    _, height, width, channels = b.shape(x)
    options = {
        "fused_activation_function": pick(rng, ACTIVATIONS),
        "per_channel": rng.random() < 0.7,
    }
    if rng.random() < 0.2:
        options["bias"] = None
    elif dtype == "int16" and operator != "depthwise_conv_2d" and rng.random() < 0.3:
        options["bias"] = "int32"
    if dtype == "int8" and operator != "transpose_conv" and rng.random() < 0.2:
        options["weights"] = "int4"
    filters, taps = int(rng.integers(1, 40)), lengths(rng, 4, 4)
    if operator == "fully_connected":
        options["keep_num_dims"] = bool(rng.random() < 0.5)
    else:
        options["stride_h"], options["stride_w"] = lengths(rng, 3, 3)
        dilations = (1, 1) if operator == "transpose_conv" else lengths(rng, 3, 3)
        if operator != "transpose_conv":
            options["dilation_h_factor"], options["dilation_w_factor"] = dilations
        fits = all(
            (t - 1) * d < n for t, d, n in zip(taps, dilations, (height, width), strict=True)
        )
        options["padding"] = pick(rng, ["same", "valid"]) if fits else "same"
    if operator == "depthwise_conv_2d":
        filters = channels * pick(rng, [1, 1, 2, 3])
    if operator == "conv_2d" and channels % 2 == 0 and rng.random() < 0.2:
        options["groups"], filters = 2, 2 * filters
    b.weighted(rng, operator, x, filters, taps, **options)


def ties(b, rng, operator, dtype):
    """Biases put large accumulators beside ties, where the multiplier's last bits decide."""
    filters, flat, limits = 256, operator == "fully_connected", np.iinfo(dtype)
    shape = (16, 1) if flat else (1, 4, 4, 1)
    x = b.input(shape, *parameters(rng, dtype)[:2])
    scales = np.float32(rng.uniform(0.001, 0.002, pick(rng, [1, filters])))
    real = 2.0 ** pick(rng, [-1, -3, -12, -21 if dtype != "int16" else -14])
    scale = np.float32(b.scale(x) * scales[0] / real * pick(rng, [1, rng.uniform(1, 2)]))
    steps = rng.integers(limits.min, limits.max, filters) + 0.5
    biases = np.rint(steps * scale / (np.float64(b.scale(x)) * scales))
    scales = scales[:1] if dtype == "uint8" else scales
    wide = (
        "int32"
        if dtype != "int16" or (operator != "depthwise_conv_2d" and rng.random() < 0.3)
        else "int64"
    )
    axis = 3 * (operator == "depthwise_conv_2d")
    stored = (filters, 1) if flat else (1, 1, 1, filters) if axis else (filters, 1, 1, 1)
    weights = b.constant(
        np.ones(stored),
        "uint8" if dtype == "uint8" else "int8",
        scales,
        axis=axis * (dtype != "uint8"),
    )
    inputs = [x, weights, b.constant(biases.clip(-(2**30), 2**30), wide, b.scale(x) * scales)]
    result, options = (*shape[:-1], filters), {"padding": "valid", "stride_h": 1, "stride_w": 1}
    if operator == "transpose_conv":
        inputs = [b.constant(result), weights, x, inputs[2]]
    options |= {"depth_multiplier": filters} if axis else {}
    b.layer(operator, inputs, b.tensor(result, dtype, scale), **({} if flat else options))
    return [(np.arange(16) - 8 * (dtype != "uint8")).astype(dtype).reshape(shape)]


def pairs(b, rng, operator, dtype):
    """All pairs of int8 codes."""
    x, y = (b.input((256, 256), *parameters(rng, dtype)) for _ in range(2))
    _binary(b, rng, operator, dtype, x, y)
    return list(np.meshgrid(*[all_codes(dtype)] * 2)) if dtype != "int16" else None


def extremes(b, rng, operator, dtype):
    """Scales that are far apart, or powers of two, or that put an activation's limit on a tie."""
    scales = pick(rng, [[1, 2**-11, 1], [2**-2, 1, 1], [0.3, 0.4, 256 / 255]])
    offset, shape = -(dtype == "int8"), (3, 1001)
    first, second, last = (
        (shape, dtype, s / 2 ** (np.iinfo(dtype).bits - 1), offset) for s in scales
    )
    options = {"pot_scale_int16": True} if operator != "mul" else {}
    inputs, output = [b.input(*first), b.input(*second)], b.tensor(*last)
    b.layer(operator, inputs, output, fused_activation_function="relu_n1_to_1", **options)


def broadcast(b, rng, operator, dtype):
    whole = lengths(rng, 3, 5, 7, 20)
    part = [pick(rng, [1, n]) for n in whole][rng.integers(5) :]
    x, own = b.input(whole, *parameters(rng, dtype)), parameters(rng, dtype)
    is_constant = rng.random() < 0.5
    y = b.constant(rng.choice(all_codes(dtype), part), *own) if is_constant else b.input(part, *own)
    _binary(b, rng, operator, dtype, *pick(rng, [(x, y), (y, x)]))


def _binary(b, rng, operator, dtype, x, y):
    shape, reach = np.broadcast_shapes(b.shape(x), b.shape(y)), 64 if operator == "mul" else 16
    output = b.tensor(shape, *parameters(rng, dtype, 4, reach))
    options = {"pot_scale_int16": bool(rng.random() < 0.5)} if operator in ("add", "sub") else {}
    if operator in ("add", "sub", "mul"):
        options["fused_activation_function"] = pick(rng, ACTIVATIONS)
    b.layer(operator, [x, y], output, **options)


def pool(b, rng, operator, dtype):
    x = b.input(lengths(rng, 2, 12, 12, 20), *parameters(rng, dtype))
    images, height, width, channels = b.shape(x)
    taps = lengths(rng, height, width) if rng.random() < 0.5 else [min(3, height), min(2, width)]
    options = dict(zip(("stride_h", "stride_w"), lengths(rng, 3, 3), strict=True))
    options |= {
        "padding": pick(rng, ["same", "valid"]),
        "filter_height": taps[0],
        "filter_width": taps[1],
    }
    made = [
        window_outputs(operator, options, *a) for a in zip("hw", (height, width), taps, strict=True)
    ]
    output = b.like(x, (images, *made, channels))
    b.layer(operator, [x], output, fused_activation_function=pick(rng, ACTIVATIONS), **options)


def mean(b, rng, operator, dtype):
    shape = [*lengths(rng, 2, 8, 8), pick(rng, [3, 160, 203])][pick(rng, [0, 0, 0, 1]) :]
    axes, keep = pick(rng, [[1, 2], [1, 2], [2, 1], [1], [-1], [0, 2]]), bool(rng.random() < 0.6)
    x = b.input(shape, *parameters(rng, dtype))
    result = np.zeros(shape).sum(tuple(axes), keepdims=keep).shape
    same = rng.random() < 0.3
    output = b.like(x, result) if same else b.tensor(result, *parameters(rng, dtype))
    b.layer(operator, [x, b.constant(axes)], output, keep_dims=keep)


def every_sum(b, rng, operator, dtype):
    """A mean of each sum in a range, many of which are ties."""
    count, (_, scale, offset) = pick(rng, [6, 14, 30]), parameters(rng, dtype)
    codes = (np.arange(-100 * count, 100 * count + 3) + np.arange(count)[:, None]) // count
    x = b.input((1, count, 1, codes.shape[1]), dtype, scale, offset)
    output = b.tensor((1, 1, *b.shape(x)[2:]), dtype, scale * pick(rng, [1, 1 / 3]), offset // 2)
    b.layer(operator, [x, b.constant([1, 2])], output, keep_dims=True)
    return [codes.astype(dtype).reshape(b.shape(x))]


def softmax(b, rng, operator, dtype):
    shape = pick(rng, [(4000, 2), (2, 1000, 10), (60, 400)])
    x = b.input(shape, *parameters(rng, dtype, 4, 32))
    form = pick(rng, [("int8", 2**-8, -128)] * 3 + [("int16", 2**-16, -32768)])
    forms = {"int8": form, "uint8": (dtype, 2**-8, 0), "int16": (dtype, 2**-15, 0)}
    output = b.tensor(shape, *forms[dtype])
    b.layer(operator, [x], output, beta=pick(rng, [1.0, 1.0, 0.7]))


def unary(b, rng, operator, dtype):
    """On all codes."""
    codes = np.append(all_codes(dtype), rng.choice(all_codes(dtype), 7))[None]
    reach = pick(rng, [(0.5, 32), (8, 16)])
    x, form = b.input(codes.shape, *parameters(rng, dtype, *reach)), parameters(rng, dtype)
    if operator in ("logistic", "tanh"):
        form = ("int8", 2**-7, 0) if operator == "tanh" else ("int8", 2**-8, -128)
        form = {"uint8": (dtype, form[1], form[2] + 128), "int16": (dtype, 2**-15, 0)}.get(
            dtype, form
        )
    elif operator == "dequantize":
        form = ("float32",)
    elif operator == "quantize":
        targets = {"int8": ["int8", "int16", "int8", "uint8"], "uint8": ["int8", "uint8"]}
        form = parameters(rng, pick(rng, targets.get(dtype, ["int8", "int16"])))
    options = {"alpha": pick(rng, [0.01, 0.1, 0.25, 0.3, 1.5])} if operator == "leaky_relu" else {}
    b.layer(operator, [x], b.tensor(codes.shape, *form), **options)
    return [codes]


def from_uint8(b, rng, operator, dtype):
    x = b.input((1, 256), *parameters(rng, "uint8"))
    form = ("float32",) if operator == "dequantize" else parameters(rng, "int8")
    b.layer(operator, [x], b.tensor((1, 256), *form))
    return [all_codes("uint8")[None]]


def from_int32(b, rng, operator, dtype):
    x = b.input((1, 999), "int32", pick(rng, [2**-18, 3e-6]))
    b.layer(operator, [x], b.tensor((1, 999), *parameters(rng, dtype)))
    return [rng.integers(-(2**21), 2**21, (1, 999), np.int32)]


def from_float(b, rng, operator, dtype):
    """On ties, and beyond both ends."""
    count, form = int(rng.integers(1000, 1100)), parameters(rng, dtype)
    b.layer(operator, [b.input((1, count), "float32")], b.tensor((1, count), *form))
    steps = rng.integers(-3, 3, count) * (np.iinfo(dtype).max // 2) + rng.integers(60, size=count)
    return [np.float32([(steps + 0.5) * np.float32(form[1])])]


def moving(b, rng, operator, dtype):
    x = b.input([n + 1 for n in lengths(rng, 2, 5, 5, 6)], *parameters(rng, dtype))
    probe, options, more = np.zeros(b.shape(x)), {}, []
    if operator == "transpose":
        order = rng.permutation(4)
        more, probe = [b.constant(order)], probe.transpose(order)
    elif operator in ("pad", "padv2"):
        widths = rng.integers(0, 3, (4, 2))
        more, probe = [b.constant(widths)], np.pad(probe, widths)
        if operator == "padv2":
            more.append(b.constant([5 if dtype == "uint8" else -5], dtype))
            b.graph.tensors[-1].quantization = b.graph.tensors[x].quantization
    elif operator in ("concatenation", "pack"):
        options["axis"] = axis = int(rng.integers(-4, 4))
        more = [b.like(x), b.like(x)]
        b.graph.inputs += more
        probe = (np.stack if operator == "pack" else np.concatenate)([probe] * 3, axis)
        options |= {"values_count": 3} if operator == "pack" else {}
    elif operator == "slice":
        more, probe = [b.constant([0, 1, 1, 0]), b.constant([-1, 1, -1, 2])], probe[:, 1:2, 1:, :2]
    elif operator == "strided_slice":
        strides = [pick(rng, [1, 2, -1, -2]) for _ in range(4)]
        firsts, stops = np.transpose([(0, 9) if s > 0 else (-1, 0) for s in strides])
        begin, end, shrink = (int(n) for n in rng.integers(16, size=3))
        shrink &= sum(1 << i for i, s in enumerate(strides) if s == 1)
        index = [
            0 if shrink >> i & 1 else slice(firsts[i], None if end >> i & 1 else stops[i], s)
            for i, s in enumerate(strides)
        ]
        more, probe = [b.constant(v) for v in (firsts, stops, strides)], probe[*index]
        options = {"begin_mask": begin, "end_mask": end, "shrink_axis_mask": shrink}
    b.layer(operator, [x, *more], b.like(x, probe.shape), **options)


def reshaping(b, rng, operator, dtype):
    """As converters write a flatten, for a batch of any size."""
    x = b.input((1, 4, 3), *parameters(rng, dtype))
    wider = b.layer("expand_dims", [x, b.constant(2)], b.like(x, (1, 4, 1, 3)))
    x = b.layer("squeeze", [wider], b.like(x, (1, 4, 3)), squeeze_dims=[2])
    shape = b.layer("shape", [x], b.tensor([3], "int32"), out_type=2)
    bounds = [b.constant([n]) for n in (0, 1, 1)]
    batch = b.layer("strided_slice", [shape, *bounds], b.tensor([], "int32"), shrink_axis_mask=1)
    new = b.layer("pack", [batch, b.constant(12)], b.tensor([2], "int32"), values_count=2)
    b.layer("reshape", [x, new], b.like(x, (1, 12)))


WEIGHTED = "conv_2d depthwise_conv_2d transpose_conv fully_connected"
MAKERS = {
    weighted: WEIGHTED,
    ties: WEIGHTED,
    pairs: "add sub mul",
    extremes: "add sub mul",
    broadcast: "add sub mul",
    pool: "average_pool_2d max_pool_2d",
    mean: "mean",
    every_sum: "mean",
    softmax: "softmax",
    unary: "logistic tanh hard_swish leaky_relu relu relu6 quantize dequantize",
    from_uint8: "quantize dequantize",
    from_int32: "quantize",
    from_float: "quantize",
    moving: "transpose pad padv2 concatenation pack slice strided_slice",
    reshaping: "reshape",
}
KINDS = {
    f"{operator}-{maker.__name__}": (maker, operator)
    for maker, operators in MAKERS.items()
    for operator in operators.split()
}


def case(kind, dtype, seed, kinds=KINDS):
    """A model's bytes, and its inputs."""
    (maker, operator, *_), b = kinds[kind], Builder()
    rng = np.random.default_rng([zlib.crc32(f"{kind} {dtype}".encode()), seed])
    inputs = maker(b, rng, operator, dtype)
    b.tensor([1], "int8", 1.0)  # so that a layer of floats is not taken for a float model
    return b.build(), inputs or [rng.choice(all_codes(dtype), b.shape(i)) for i in b.graph.inputs]
