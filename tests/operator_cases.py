"""Seeded models of one layer, as in layer_cases.py, for the rarer operators and types."""

import layer_cases
import numpy as np
from layer_cases import all_codes, lengths, parameters, pick


def values(rng, dtype, shape, least=None):
    """Random values of any type, from `least` on."""
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if dtype == "float32":
        numbers = np.float32(rng.normal(0, 4, shape))
        return numbers if least is None else np.abs(numbers) + np.float32(1e-3)
    limits = np.iinfo("int16" if dtype in ("int32", "int64") else dtype)
    return rng.integers(limits.min if least is None else least, limits.max + 1, shape).astype(dtype)


def form(rng, dtype, *reach):
    return parameters(rng, dtype, *reach) if dtype in ("int8", "uint8", "int16") else (dtype,)


def given(b, rng):
    return [values(rng, b.dtype(i), b.shape(i)) for i in b.graph.inputs]


def function(b, rng, operator, dtype):
    own = form(rng, dtype, 0.5, 8)
    least = own[-1] if operator in ("rsqrt", "sqrt", "log") else None
    if dtype in ("int8", "uint8", "int16"):
        x = all_codes(dtype)[None]
        x = x[:, x[0] >= least] if least is not None else x
    else:
        x = values(rng, dtype, (1, 20000), least)
    options = {"approximate": bool(rng.random() < 0.5)} if operator == "gelu" else {}
    target = [pick(rng, ["float32", "int32"])] if operator == "cast" else form(rng, dtype)
    b.layer(operator, [b.input(x.shape, *own)], b.tensor(x.shape, *target), **options)
    return [x]


def two(b, rng, operator, dtype):
    whole, own, other = (3, 40, 50), form(rng, dtype), form(rng, dtype, 0.5, 4)
    other = own if operator in ("maximum", "minimum") else other
    if (operator, dtype) == ("prelu", "int16"):
        other = form(rng, "int8", 0.5, 2)
    x, y = b.input(whole, *own), b.input(pick(rng, [whole, (50,), (1, 40, 1)]), *other)
    target = own if operator in ("maximum", "minimum") else form(rng, dtype, 16, 64)
    is_test = operator.startswith(("equal", "not", "less", "greater"))
    b.layer(operator, [x, y], b.tensor(whole, *(["bool"] if is_test else target)))
    first, second = given(b, rng)
    if "div" in operator or "mod" in operator:
        zero = other[2] if len(other) == 3 else 0
        second[second == zero] = zero ^ 1
    return [first, second]


def several(b, rng, operator, dtype):
    own = form(rng, dtype)
    b.layer(
        operator, [b.input((9, 50), *own) for _ in range(3)], b.tensor((9, 50), *form(rng, dtype))
    )


def along(b, rng, operator, dtype):
    shape, axes = (3, 4, 5, 40), pick(rng, [[1, 2], [1], [-1], [0, 2]])
    x, keep = b.input(shape, *form(rng, dtype)), bool(rng.random() < 0.5)
    if operator.startswith("arg"):
        output = b.tensor(np.zeros(shape).sum(axes[0]).shape, "int32")
        b.layer(operator, [x, b.constant(axes[0])], output, output_type=2)
    elif operator == "cumsum":
        output, options = b.tensor(shape, *form(rng, dtype, 20, 60)), rng.random(2) < 0.5
        b.layer(
            operator, [x, b.constant(axes[0])], output, exclusive=options[0], reverse=options[1]
        )
    else:
        kept = np.zeros(shape).sum(tuple(axes), keepdims=keep).shape
        output = b.tensor(kept, *form(rng, dtype, 20, 99)) if operator == "sum" else b.like(x, kept)
        b.layer(operator, [x, b.constant(axes)], output, keep_dims=keep)
    return given(b, rng)


def rows(b, rng, operator, dtype):
    shape, half = pick(rng, [(2000, 2), (300, 10), (30, 400)]), 128 * (dtype == "uint8")
    fixed = (
        (dtype, 1 / 128, half) if operator == "l2_normalization" else (dtype, 1 / 16, half + 127)
    )
    x, options = (
        b.input(shape, *form(rng, dtype, 2, 32)),
        {"beta": 0.9} if operator == "softmax" else {},
    )
    b.layer(operator, [x], b.like(x) if dtype == "float32" else b.tensor(shape, *fixed), **options)
    return given(b, rng)


def resize(b, rng, operator, dtype):
    x = b.input([*lengths(rng, 2, 9, 9), pick(rng, [3, 16])], *form(rng, dtype))
    images, *inputs, channels = b.shape(x)
    size = pick(rng, [lengths(rng, 30, 30), [2 * n for n in inputs]])
    options = pick(rng, [{}, {"align_corners": True}, {"half_pixel_centers": True}])
    b.layer(operator, [x, b.constant(size)], b.like(x, (images, *size, channels)), **options)


def rearranging(b, rng, operator, dtype):
    x, c = b.input((4, 4, 6, 8), *form(rng, dtype)), b.constant
    more, shapes, options = {
        "split_v": ([c([3, -1, 1]), c(-1)], [(4, 4, 6, n) for n in (3, 4, 1)], {"num_splits": 3}),
        "split": ([c(2)], [(4, 4, 2, 8)] * 3, {"num_splits": 3}),
        "unpack": ([], [(4, 4, 8)] * 6, {"num": 6, "axis": -2}),
        "mirror_pad": ([c([[0, 0], [1, 2], [3, 0], [0, 1]])], [(4, 7, 9, 9)],
                       {"mode": pick(rng, [0, 1])}),
        "tile": ([c([1, 2, 1, 3])], [(4, 8, 6, 24)], {}),
        "broadcast_to": ([c([2, 4, 4, 6, 8])], [(2, 4, 4, 6, 8)], {}),
        "reverse_v2": ([c([2])], [(4, 4, 6, 8)], {}),
        "space_to_depth": ([], [(4, 2, 3, 32)], {"block_size": 2}),
        "depth_to_space": ([], [(4, 8, 12, 2)], {"block_size": 2}),
        "space_to_batch_nd": ([c([2, 3]), c([[1, 1], [0, 3]])], [(24, 3, 3, 8)], {}),
        "batch_to_space_nd": ([c([2, 2]), c([[1, 0], [2, 3]])], [(1, 7, 7, 8)], {}),
        "gather": ([c(rng.integers(6, size=(4, 3)))], [(4, 4, 3, 8)], {"axis": 2, "batch_dims": 1}),
        "gather_nd": ([c(rng.integers(4, size=(5, 2)))], [(5, 6, 8)], {}),
        "embedding_lookup": ([c([3, 0, 3])], [(3, 4, 6, 8)], {}),
    }[operator]  # fmt: skip
    inputs = [*more, x] if operator in ("split", "embedding_lookup") else [x, *more]
    b.layer(operator, inputs, [b.like(x, shape) for shape in shapes], **options)


def choosing(b, rng, operator, dtype):
    x = b.input((4, 6), *form(rng, dtype))
    b.graph.inputs.append(y := b.like(x, {"select_v2": (6,), "fill": ()}.get(operator, (2, 3))))
    inputs = {
        "select_v2": [b.constant(rng.random((4, 1)) < 0.5, "bool"), x, y],
        "dynamic_update_slice": [x, y, b.constant(rng.integers(5, size=2))],
        "fill": [b.constant([4, 6]), y],
    }[operator]
    b.layer(operator, inputs, b.like(x))
    return given(b, rng)


def rescaling(b, rng, operator, dtype):
    parts = [b.input((1, 256), *form(rng, dtype)) for _ in range(3)]
    b.layer(operator, parts, b.like(parts[0], (3, 256)), axis=0)
    return [all_codes(dtype)[None]] * 3


def matrices(b, rng, operator, dtype):
    flips = [bool(flip) for flip in rng.random(2) < 0.5]
    x = b.input((2, 3, *(40, 7)[:: -1 if flips[0] else 1]), *form(rng, dtype, 1, 2))
    y = b.input(
        (3, *(7, 50)[:: -1 if flips[1] else 1]), *form(rng, dtype, 1, 2)[: pick(rng, [2, 3])]
    )
    output = b.tensor((2, 3, 40, 50), *form(rng, dtype, 4, 16))
    b.layer(operator, [x, y], output, adj_x=flips[0], adj_y=flips[1])


def variable(b, *args):
    index = b.tensor(*args)
    b.graph.tensors[index].isVariable = True
    return index


def matrix(b, rng, shape, dtype="int8", reach=1.0):
    codes = values(rng, dtype, shape, -np.iinfo(dtype).max)
    return b.constant(codes, dtype, rng.uniform(0.3, 1) * reach / np.iinfo(dtype).max)


def lstm(b, rng, operator, dtype):
    (batch, depth, units), is_time_major = lengths(rng, 3, 20, 40), bool(rng.random() < 0.5)
    outer = (30, batch) if is_time_major else (batch, 30)
    x, own = b.input((*outer, depth), *form(rng, dtype, 1, 4)), form(rng, dtype, 1, 2)
    weights = [matrix(b, rng, (units, n)) for n in (depth, units) for _ in range(4)]
    wide = "int32" if dtype == "int8" else "int64"
    biases = [b.constant(rng.integers(-9999, 9999, units), wide, 1e-4) for _ in range(4)]
    cell = variable(b, (batch, units), "int16", 2.0 ** rng.integers(-15, -8))
    states = [variable(b, (batch, units), *own), cell]
    inputs = [x, *weights, *[None] * 3, *biases, None, None, *states, *[None] * 4]
    options = {"time_major": is_time_major, "cell_clip": pick(rng, [0.0, 10.0, 0.7])}
    output = b.tensor((*outer, units), *own)
    b.layer(operator, inputs, output, fused_activation_function="tanh", **options)
    inner = [b.tensor([0], "float32") for _ in range(4)]
    b.graph.operators[-1].intermediates = [*inner, b.tensor([0], *own)]


def svdf(b, rng, operator, dtype):
    (batch, depth, units, length), rank = lengths(rng, 3, 20, 200, 8), pick(rng, [1, 2])
    x, filters = b.input((batch, depth), *form(rng, dtype, 1, 2)), units * rank
    memory = variable(b, (batch, filters * length), *form(rng, "int16", 4, 8))
    features, times = (
        matrix(b, rng, (filters, depth)),
        matrix(b, rng, (filters, length), "int16", 0.2),
    )
    bias = b.constant(rng.integers(-9999, 9999, units), "int32", b.scale(memory) * b.scale(times))
    output = b.tensor((batch, units), *form(rng, dtype, 1, 2))
    b.layer(
        operator,
        [x, features, times, bias, memory],
        output,
        rank=rank,
        fused_activation_function="relu",
    )


COMPARISONS = "equal not_equal less less_equal greater greater_equal"
REARRANGING = "split split_v unpack mirror_pad tile broadcast_to reverse_v2 space_to_depth"
REARRANGING += " depth_to_space space_to_batch_nd batch_to_space_nd gather gather_nd"
MAKERS = [
    (function, "abs rsqrt sqrt exp log", "int8 int16 float32"),
    (function, "elu gelu", "int8"),
    (function, "relu_n1_to_1 relu_0_to_1", "int8 uint8"),
    (function, "neg square floor ceil round zeros_like", "float32"),
    (function, "cast", "uint8 int32 float32"),
    (function, "logical_not", "bool"),
    (two, "maximum minimum div prelu", "int8 uint8 int16"),
    (two, "squared_difference", "int8 int16 float32"),
    (two, "add sub mul div floor_div floor_mod maximum", "int32 float32"),
    (two, COMPARISONS, "int8 int32"),
    (two, "logical_and logical_or", "bool"),
    (several, "add_n", "int8"),
    (along, "sum reduce_max reduce_min", "int8 uint8 int16"),
    (along, "arg_max arg_min", "int8 uint8 float32"),
    (along, "reduce_all reduce_any", "bool"),
    (along, "cumsum", "int8"),
    (rows, "log_softmax l2_normalization", "int8 uint8"),
    (rows, "softmax log_softmax", "float32"),
    (resize, "resize_nearest_neighbor resize_bilinear", "int8 uint8 int16"),
    (rearranging, f"{REARRANGING} embedding_lookup", "int8"),
    (choosing, "select_v2 dynamic_update_slice fill", "int8"),
    (rescaling, "concatenation", "uint8"),
    (matrices, "batch_matmul", "int8 int16"),
    (lstm, "unidirectional_sequence_lstm", "int8 int16"),
    (svdf, "svdf", "int8"),
]
KINDS = {
    f"{operator}-{maker.__name__}-{dtype}": (maker, operator, dtype)
    for maker, operators, types in MAKERS
    for operator in operators.split()
    for dtype in types.split()
} | {
    f"{kind}-uint8": (*row, "uint8")
    for kind, row in layer_cases.KINDS.items()
    if "from_" not in kind and "every_sum" not in kind
}


def case(kind, seed):
    return layer_cases.case(kind, KINDS[kind][2], seed, KINDS)
