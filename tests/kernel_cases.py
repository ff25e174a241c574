"""Seeded kernel calls on hard input, for every device."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from ggml_cases import WIDTH, importances, weights
from kernel_check import check
from kernel_inputs import FIT_STYLES, floats, integers, pick, scales_for, signed, stored, values_of
from tile_cases import tiles

from qtool.arrays import Memory
from qtool.devices.cpu_ref import Reference
from qtool.ops.base import Chunk, Encoding, Loading, Op, Parameters
from qtool.ops.calibrate import HISTOGRAM_BITS, Costs, Fit, Histogram, Ranges
from qtool.ops.cast import Cast
from qtool.ops.convolution import Axis, Convolution
from qtool.ops.dequantize import Dequantize
from qtool.ops.gemm import FAMILIES, Product, Stage, WideStage
from qtool.ops.ggml import DecodeBlocks, EncodeBlocks
from qtool.ops.quantize import Quantize
from qtool.ops.rule import Rule
from qtool.types import table as dtypes
from qtool.types.ggml import EVERY_GGML_TYPE, Q4_1
from qtool.types.grid import Granularity
from qtool.types.table import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8

LENGTHS = [1, 2, 3, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 511, 513, 1023, 2047, 2049]
ROUNDINGS = ["half-even", "half-away", "toward-zero"]
RULES = [
    Rule(reciprocal, offset, rounding)
    for reciprocal, offset in [
        *itertools.product([False, True], ["after", "before"]),
        (True, "fused"),
    ]
    for rounding in ROUNDINGS
]
MSE = Fit(tuple(np.float32([1, 1.1, 0.97, 0.9, 0.8, 0.55]).tolist()))
CODES = [row for row in dtypes.QUANTIZED_TYPES if not row.block_size]
BLOCK_FORMATS = [row for row in dtypes.QUANTIZED_TYPES if row.block_size]
LAYOUTS = [
    ((4099,), Granularity()),
    ((5, 1301), Granularity(axis=0)),
    ((301, 7), Granularity(axis=0)),
    ((3, 9000), Granularity(axis=0)),
    ((40, 96), Granularity(axis=0)),
    ((6, 1100), Granularity(axis=1)),
    ((1500, 3), Granularity(axis=1)),
    ((70, 48), Granularity(axis=1)),
    ((4, 5, 131), Granularity(axis=1)),
    ((30, 11, 9), Granularity(axis=1)),
    ((9, 576), Granularity(block_size=32)),
    ((9, 304), Granularity(block_size=16)),
    ((5, 1024), Granularity(block_size=16)),
    ((5, 1024), Granularity(block_size=128)),
    ((13, 101), Granularity(block_size=32)),
    ((21, 50), Granularity(block_size=3)),
    ((33, 9), Granularity(block_size=1)),
    ((3, 2500), Granularity(block_size=1100)),
    ((70, 45), Granularity(block_size=32, block_axis=0)),
    ((3, 10, 1030), Granularity(block_size=4, block_axis=1)),
    ((2, 37, 70), Granularity(block_size=(16, 32))),
    ((11, 23), Granularity(block_size=(3, 5))),
    ((1,), Granularity()),
]


class Case(NamedTuple):
    id: str
    op: Op
    chunk: Chunk


def cases(group=None, small=False):
    """The cases of one group, or of all `GROUPS`. `small` has far fewer types and switches."""
    for name in [group] if group else GROUPS:
        rng = np.random.default_rng(list(CORE_GROUPS).index(name))
        for number, (label, op, chunk) in enumerate(CORE_GROUPS[name](rng, small)):
            yield Case(f"{name} {number}: {label} [{chunk.start}:+{chunk.count}]", op, chunk)


def check_all(device, group, small=False):
    for name, op, chunk in cases(group, small):
        try:
            check(device.prepare(op), op, chunk)
        except AssertionError as error:
            error.add_note(name)
            raise


def output_of(dtype, count):
    return np.zeros(dtype.length(count), dtype.storage)


def _stretches(rng, size, *types):
    """The whole tensor, and chunks of it that start at any byte of these types and end anywhere."""
    yield 0, size
    group = max(dtype.group for dtype in types)
    for longest in (size, 70) if size > 2 * group else ():
        start = int(rng.integers(size // group)) * group
        yield start, int(rng.integers(1, min(longest, size - start) + 1))


def _encoding(rng, dtype, layout, scale_dtype=FLOAT32, asymmetric=False, narrow=False):
    """Every type gets a global scale, which only some may use."""
    shape, granularity = layout
    offset, narrow = 0, narrow and dtype.is_integer and not dtype.is_unsigned
    if dtype.is_integer and dtype.bits < 32:
        offset = None if asymmetric else int(rng.integers(dtype.lowest + narrow, dtype.highest))
    if dtype.block_size:
        scale_dtype = dtype.scale_dtype
    grid, global_scale = granularity.resolve(shape).grid(shape), np.float32(pick(rng, [2688, 3.7]))
    return Encoding(dtype, grid, scale_dtype, offset, float(global_scale), narrow)


def _parameters(rng, encoding, start, count):
    """A chunk that has only parameters, and each of its values' scale."""
    blocks, dtype = len(encoding.grid.window(start, count)), encoding.dtype
    offset = None
    if encoding.offset is None:
        offset = rng.integers(encoding.lowest, dtype.highest + 1, blocks).astype(dtype.widened)
    chunk = Chunk(
        start, count, None, None, Parameters(scales_for(rng, encoding.scale_dtype, blocks), offset)
    )
    return chunk, encoding.widen(chunk.given)[0][encoding.blocks(chunk)]


def _source(rng, dtype):
    if not dtype.quantized:
        return Loading(dtype)
    offset = int(rng.integers(dtype.lowest, dtype.highest)) if dtype.is_integer else 0
    scale = np.float32(pick(rng, [0.37, 0.37, -0.37, -1, 0]))
    return Loading(dtype, float(scale), offset if dtype.bits < 32 else 0)


def _layouts(rng, dtype, how_many):
    if dtype.block_size:
        size = dtype.block_size
        return [
            ((7, 320), Granularity(block_size=size)),
            ((5, 75), Granularity(block_size=size)),
            ((40, 9), Granularity(block_size=size, block_axis=0)),
        ]
    return [LAYOUTS[i] for i in sorted(rng.permutation(len(LAYOUTS))[:how_many])]


def _variants(small):
    """(source, codes, number of layouts, the other arguments of `_encoding`)"""
    every = len(LAYOUTS)
    yield FLOAT32, UINT8, every, (FLOAT32, True)
    yield BFLOAT16, dtypes.INT4, every, (BFLOAT16, False)
    yield FLOAT16, dtypes.E4M3, 4, (FLOAT16, False)
    yield from ((FLOAT32, dtype, 3, ()) for dtype in BLOCK_FORMATS)
    yield FLOAT32, dtypes.INT2, 3 if small else every, (FLOAT32, True, True)
    yield from ((FLOAT32, dtype, 1, ()) for dtype in (dtypes.E4M3FNUZ, dtypes.E2M1))
    if small:
        return
    for i, dtype in enumerate(CODES):
        yield FLOAT32, dtype, 4, ()
        yield dtypes.WIDE_FLOATS[i % 4], dtype, 3, (dtypes.SCALE_TYPES[i % 3], True)
        yield dtype, CODES[(i + 3) % len(CODES)], 2, ()
    yield BFLOAT16, dtypes.UINT4, every, (FLOAT16, True)
    yield FLOAT64, INT8, 3, ()
    yield from ((FLOAT32, dtype, 2, (FLOAT32, False, True)) for dtype in (INT8, INT32))


def _cast(rng, small):
    types = dtypes.ELEMENT_TYPES
    pairs = list(itertools.product(types, types))
    if small:
        pairs = [(t, types[(5 * i + 3) % len(types)]) for i, t in enumerate(types)]
        pairs += [(FLOAT32, t) for t in (UINT8, FLOAT16, BFLOAT16, dtypes.E4M3, dtypes.INT64)]
        pairs += [(FLOAT32, dtypes.E5M2FNUZ), (FLOAT32, dtypes.E8M0), (dtypes.E4M3FNUZ, FLOAT16)]
    pools = {source: values_of(rng, source) for source in types}
    for source, target in pairs:
        ops = [Cast(source, target)]
        if not small and source.is_float and target.is_integer:
            ops += [Cast(source, target, True, rounding) for rounding in ROUNDINGS[:2]]
        elif not small:
            ops.append(Cast(source, target, True))
        if target.is_float and target.bits <= 8 and source in (FLOAT32, FLOAT64):
            ops += [Cast(source, target, wrap, as_onnx=True) for wrap in (False, True)]
        if target.is_float and source is dtypes.E4M3FNUZ:
            ops.append(Cast(source, target, True, as_onnx=True))
        pool = pools[source]
        for op in ops:
            for values in (pool, rng.choice(pool, pick(rng, LENGTHS))):
                chunk = Chunk(
                    0, values.size, stored(values, source), output_of(target, values.size)
                )
                yield op, op, chunk


def _quantize_case(rng, op, start, count):
    chunk, scale = _parameters(rng, op.encoding, start, count)
    data = floats(rng, op.source.dtype, op.encoding.dtype, scale)
    return op, op, chunk._replace(data=data, out=output_of(op.encoding.dtype, count))


def _quantize(rng, small):
    for i, (source, dtype, layouts, switches) in enumerate(_variants(small)):
        for layout in _layouts(rng, dtype, layouts):
            encoding = _encoding(rng, dtype, layout, *switches)
            op = Quantize(_source(rng, source), encoding, stats=i % 3 == 1)
            for start, count in _stretches(rng, math.prod(layout[0]), source, dtype):
                yield _quantize_case(rng, op, start, count)
    for i, rule in enumerate(RULES[1::4] if small else RULES):
        dtype = [UINT8, INT8, dtypes.UINT16, dtypes.INT4][i % 4]
        for layout in [LAYOUTS[0]] * 4 + [LAYOUTS[5], LAYOUTS[10]]:
            encoding = _encoding(rng, dtype, layout)
            if rule.offset != "after" and rng.random() < 0.3:
                encoding = encoding._replace(offset=encoding.offset + 0.375)
            op = Quantize(Loading(FLOAT32), encoding, rule)
            yield _quantize_case(rng, op, 0, math.prod(layout[0]))
    for count, dtype in itertools.product(
        LENGTHS, [UINT8, dtypes.INT4, dtypes.UINT2][: 2 if small else 3]
    ):
        op = Quantize(Loading(FLOAT32), _encoding(rng, dtype, ((count,), Granularity())))
        yield _quantize_case(rng, op, 0, count)
    for source in [BFLOAT16] if small else [BFLOAT16, FLOAT16, INT8, dtypes.UINT16, dtypes.E5M2]:
        data = stored(values_of(rng, source), source)
        op = Quantize(_source(rng, source), _encoding(rng, INT8, (data.shape, Granularity())))
        for scale in (0.25, 0.011257382109761238):
            yield (
                op,
                op,
                Chunk(
                    0, data.size, data, output_of(INT8, data.size), Parameters(np.float32([scale]))
                ),
            )


def _fit_data(rng, source, encoding, start, count, style):
    if source.quantized:
        return stored(rng.choice(values_of(rng, source), count), source)
    blocks = encoding.blocks(Chunk(start, count, None, None))
    with np.errstate(all="ignore"):
        return stored(FIT_STYLES[style](rng, blocks), source, rounded=True)


def _fit(rng, small):
    styles = itertools.cycle(FIT_STYLES)
    for i, (source, dtype, layouts, switches) in enumerate(_variants(small)):
        if dtype is INT32:
            continue
        for j, layout in enumerate(_layouts(rng, dtype, layouts) * (3 if dtype.block_size else 1)):
            encoding = _encoding(rng, dtype, layout, *switches)
            if encoding.offset is not None:
                middle = (dtype.highest + 1) // 2 if dtype.is_unsigned else 0
                encoding = encoding._replace(offset=middle)
            rule = RULES[i % len(RULES)] if i > 5 and dtype.is_integer else Rule()
            fits = [Fit(), MSE] if i < 6 else [MSE if i % 2 else Fit()]
            spans = list(encoding.grid.spans(700, 4))
            for fit, span in itertools.product(
                fits, [range(spans[-1].stop), spans[j % len(spans)]]
            ):
                op, style = Quantize(_source(rng, source), encoding, rule, fit, True), next(styles)
                chunk, _ = _parameters(rng, encoding, span.start, len(span))
                data = _fit_data(rng, source, encoding, span.start, len(span), style)
                yield (
                    f"{style} {op}",
                    op,
                    Chunk(*chunk[:2], data, output_of(dtype, len(span)), chosen=chunk.given),
                )


def _weights(rng, count):
    """Periods from one value to the whole chunk, of weights that span all their bits."""
    period = pick(rng, [1, 3, 32, 100, 576, 2100, count])
    return (rng.integers(1, 2**26, period) >> rng.integers(0, 26, period)).astype(np.uint32)


def _signed_and_weighted(rng, small):
    """The cases of `fit` and `costs` again, with weights and, where they can be, signed scales."""
    for _, op, chunk in itertools.chain(_fit(rng, small), _costs(rng, small)):
        can_sign = op.encoding.dtype.is_integer and op.encoding.offset is not None
        if isinstance(op, Quantize) and can_sign and not op.encoding.narrow:
            dividing = Rule(rounding=op.rule.rounding)
            op = replace(op, rule=dividing, fit=op.fit._replace(signed=True))
        elif isinstance(op, Quantize) and not op.fit.searches:
            continue
        yield op, op, chunk._replace(weights=_weights(rng, chunk.count))


def _dequantize(rng, small):
    for i, (_, dtype, layouts, switches) in enumerate(_variants(small)):
        pool, target = values_of(rng, dtype), dtypes.SCALE_TYPES[i // 2 % 3]
        for layout in [(pool.shape, Granularity()), *_layouts(rng, dtype, layouts)]:
            encoding = _encoding(rng, dtype, layout, *switches)
            op = Dequantize(encoding, target, distribute=dtype.is_integer and i % 4 == 1)
            for start, count in _stretches(rng, math.prod(layout[0]), dtype):
                data = stored(np.resize(rng.permutation(pool), count), dtype)
                chunk, _ = _parameters(rng, encoding, start, count)
                given = chunk.given._replace(
                    scale=signed(rng, chunk.given.scale, encoding.scale_dtype)
                )
                yield op, op, Chunk(start, count, data, output_of(target, count), given)


def _reductions(rng, small):
    """(source, encoding, a chunk with only its data, the size of its window)"""
    styles = itertools.cycle(FIT_STYLES)
    for source, dtype, layouts, switches in list(_variants(small))[: 4 if small else 12]:
        for layout in _layouts(rng, dtype, layouts):
            encoding = _encoding(rng, dtype, layout, *switches)
            for start, count in _stretches(rng, math.prod(layout[0]), source, dtype):
                data = _fit_data(rng, source, encoding, start, count, next(styles))
                blocks = len(encoding.grid.window(start, count))
                yield _source(rng, source), encoding, Chunk(start, count, data, None), blocks


def _ranges(rng, small):
    for source, encoding, chunk, blocks in _reductions(rng, small):
        op = Ranges(source, encoding)
        yield op, op, chunk._replace(out=np.zeros(2 * blocks, np.float32))


def _costs(rng, small):
    for source, encoding, chunk, blocks in _reductions(rng, small):
        ranges = np.zeros(2 * blocks, np.float32)
        Reference().prepare(Ranges(source, encoding))(chunk._replace(out=ranges))
        with np.errstate(all="ignore"):
            scale, offset, _ = MSE.candidates(encoding, *ranges.reshape(2, -1))
            scale = encoding.effective(scale)
        if np.isfinite(scale[0]).all():
            op, out = Costs(source, encoding, Rule(), len(scale)), np.zeros(scale.size, np.uint64)
            yield (
                op,
                op,
                chunk._replace(out=out, candidates=Parameters(scale.ravel(), offset.ravel())),
            )


def _histogram(rng, small):
    for dtype in [FLOAT32] if small else [*dtypes.WIDE_FLOATS, INT8]:
        for count, shift in itertools.product([1, 33, 5001], [21, 10, 0]):
            source = _source(rng, dtype)
            data = floats(rng, dtype, INT8, np.full(count, 0.5, np.float32))
            chunk = Chunk(0, count, data, np.zeros(2 << HISTOGRAM_BITS, np.uint32))
            with np.errstate(all="ignore"):
                bits = source.load(chunk)[[0, -1]].view(np.uint32).tolist()
            keys = [b ^ (0xFFFFFFFF if b >> 31 else 1 << 31) for b in bits]
            op = Histogram(source, shift, tuple(k >> shift >> HISTOGRAM_BITS for k in keys))
            yield op, op, chunk


def _make_stage(rng, source, target, variant, columns, typical):
    """A stage that maps accumulators of about `typical` into the target, with some extremes."""
    real = 2.0 ** rng.integers(-1, 3, columns) * 2.0 ** round(math.log2(target.highest / typical))
    real *= np.where(rng.random(columns) < 0.5, 1, rng.uniform(0.5, 1, columns))
    extreme = rng.random(columns) < 0.15
    offset, shift = int(rng.integers(target.lowest, target.highest)) // 2, np.zeros(columns)
    if variant in FAMILIES["float"]:
        real[extreme] = rng.choice([1e-30, 2.0**29, 1], extreme.sum())
        multiplier = real.astype(np.float64 if variant == "float64" else np.float32)
    elif variant in FAMILIES["fixed-point"]:
        fraction, exponent = np.frexp(real)
        multiplier = np.where(extreme, rng.choice([0, 1, 2**31 - 1], columns), fraction * 2**31)
        shift = np.where(
            extreme, rng.choice([-30, -9, 0, 1, 31], columns), np.minimum(-exponent, 31)
        )
    else:
        shift = np.where(extreme, rng.choice([0, 31], columns), 12)
        multiplier = np.where(extreme, rng.choice([-3, 2**31 - 1], columns), np.ceil(real * 4096))
        offset = pick(rng, [offset, offset, -(2**31)])
    if variant not in FAMILIES["float"]:
        multiplier = multiplier.astype(np.int32)
    bias = rng.integers(-typical // 4, typical // 4 + 1, columns)
    bias[rng.random(columns) < 0.05] = 2**31 - 1
    lowest, highest = target.lowest + pick(rng, [0, 3]), target.highest - pick(rng, [0, 20])
    bias, shift = bias.astype(np.int32), shift.astype(np.int32)
    return Stage(source, target, variant, bias, multiplier, shift, offset, lowest, highest)


def _stage(rng, small):
    targets = [UINT8, INT8, dtypes.INT16, dtypes.UINT16]
    for i, variant in enumerate(itertools.chain(*FAMILIES.values())):
        pairs = [(INT32, targets[i % 4]), (INT32, targets[(i + 2) % 4]), (targets[i % 4], INT8)]
        for source, target in pairs[: 1 if small else 3]:
            for columns in [1] * 8 + [3, 64, 203, 1500]:
                typical = pick(rng, [300, 2**17, 2**30])
                op = _make_stage(rng, source, target, variant, columns, typical)
                count = pick(rng, LENGTHS) + pick(rng, [0, 3000])
                data = integers(rng, source, count, typical)
                chunk = Chunk(int(rng.integers(5000)), count, data, output_of(target, count))
                yield f"{variant} {source} to {target}, {columns} columns", op, chunk


def _product(rng, small):
    shapes = [(1, 1, 1), (3, 5, 0), (7, 33, 2), (13, 65, 67), (2, 17, 1), (64, 128, 64)]
    shapes += [(131, 79, 259), (9, 300, 31), (5, 19, 4500), (270, 3, 5), (1, 70, 1031)]
    shapes += [] if small else [(1100, 4, 4), (300, 1, 16), (140, 21, 17)]
    variants = itertools.cycle(["double"] if small else itertools.chain(*FAMILIES.values()))
    for a_type, b_type in itertools.product([UINT8, INT8], repeat=2):
        for i, (rows, columns, depth) in enumerate([*shapes, (2, 3, 70001)]):
            a, b = integers(rng, a_type, rows * depth), integers(rng, b_type, depth * columns)
            b_offset = integers(rng, b_type, columns).astype(np.int32) * (i % 3 > 0)
            a_offset = int(integers(rng, a_type, 1)[0]) * (i % 4 > 0)
            if depth > 70000:  # the sum wraps int32, and pairs of products pass int16
                a[:], b[:], b_offset[:] = a_type.highest, b_type.highest, b_type.lowest
            b = Memory(b_type, (columns, depth) if i % 2 else (depth, columns), b)
            typical, per_column = 5000 * math.isqrt(depth + 1), pick(rng, [1, columns])
            fused = _make_stage(rng, INT32, a_type, next(variants), per_column, typical)
            for stage in (None, fused):
                op, out = (
                    Product(a_type, a_offset, b, bool(i % 2), b_offset, stage),
                    a_type if stage else INT32,
                )
                label = f"{a_type} x {b_type}, {rows}x{depth}x{columns}, {stage and stage.variant}"
                yield (
                    label,
                    op,
                    Chunk(3 * columns, rows * columns, a, output_of(out, rows * columns)),
                )


def _ggml(rng, small):
    """Hard blocks in numbers that fill no whole vector, and any bytes to decode."""
    kinds, importance = weights(rows=1 if small else 3), importances()
    hard = np.concatenate([kinds["last bits"]] if small else list(kinds.values())).ravel()
    spoilt = kinds["ordinary"][0].copy()
    spoilt[[3, 700]] = np.nan
    unfit = np.where(np.arange(WIDTH) % 400 == 7, [-np.inf, 1e20, 9e8] * 256, spoilt).astype("f4")
    inputs = [(hard, "none"), (hard, "lone")]
    inputs += [] if small else [(hard, "wide"), (spoilt, "zeros"), (unfit, "none")]
    # cpu-ref takes long over a grid, so those types get a row of each kind.
    few = hard.reshape(-1, WIDTH)[:: 1 if small else 3].ravel()
    grid_inputs = [(few, "lone"), (spoilt, "none")] + ([] if small else [(unfit, "zeros")])
    for dtype in EVERY_GGML_TYPE:
        written = grid_inputs if dtype.together > 1 else inputs
        # Loads and stores are the same for all types, so one of them tries the other floats.
        for real in [FLOAT32, FLOAT16, BFLOAT16, FLOAT64][: 4 if dtype is Q4_1 else 1]:
            for values, label in written if dtype.search else []:
                given = None if label == "none" else Parameters(importance[label])
                data, out = stored(values, real, rounded=True), output_of(dtype, values.size)
                op = EncodeBlocks(real, dtype, bool(given), stats=True)
                yield f"{real} to {dtype}, {label}", op, Chunk(0, values.size, data, out, given)
            if real is not FLOAT64:
                count = dtype.group * (3 if small else 131)
                data = rng.integers(256, size=dtype.nbytes(count), dtype=np.uint8)
                chunk = Chunk(0, count, data, output_of(real, count))
                yield f"{dtype} to {real}", DecodeBlocks(dtype, real), chunk


def _make_wide_stage(rng, target, columns, typical):
    stage = _make_stage(
        rng, INT64, target, pick(rng, ["single", "single", "float64"]), columns, typical
    )
    bias = np.where(stage.bias == 2**31 - 1, pick(rng, [2**47, -(2**62)]), stage.bias.astype("i8"))
    return WideStage(**vars(stage) | {"bias": bias, "shift": np.maximum(stage.shift, -7)})


def _axis(rng, taps):
    stride, dilation, spacing = pick(rng, [(1, 1, 1), (2, 1, 1), (3, 2, 1), (1, 3, 1), (1, 1, 2)])
    inputs, outputs, before = (int(n) for n in rng.integers([1, 1, -2], [12, 10, 5]))
    return Axis(inputs, outputs, taps, stride, dilation, before, spacing)


def _convolution(rng, small):
    # Each has its groups, a group's channels and filters, and the taps down and across.
    shapes = [(1, 3, 8, 3, 3), (1, 16, 16, 1, 1), (1, 5, 70, 2, 3), (1, 1, 1, 5, 4)]
    shapes += [(1, 300, 33, 3, 2), (3, 2, 5, 2, 2), (2, 7, 37, 1, 3), (2, 1, 1, 17, 16)]
    shapes += [(8, 1, 1, 3, 3), (5, 1, 3, 3, 3), (64, 1, 1, 2, 5), (531, 1, 1, 3, 3)]
    kinds = [(INT8, INT32), (INT8, INT32), (INT8, INT32), (INT16, INT64), (INT16, INT32)]
    variants = itertools.cycle(itertools.chain(*FAMILIES.values()))
    for shape, (source, sums) in itertools.product(shapes, kinds):
        groups, depth, filters, *taps = shape
        (down, across), filters = (_axis(rng, n) for n in taps), filters * groups
        images = pick(rng, [1, 2, 3]) if filters > 40 else pick(rng, [1, 50])
        weights = integers(rng, INT8, filters * math.prod(taps) * depth).reshape(filters, *taps, -1)
        x = integers(rng, source, images * down.inputs * across.inputs * groups * depth)
        offset, other = integers(rng, source, 2).tolist()
        if rng.random() < 0.2:  # the largest sums
            x[:], weights[:] = source.lowest, -128
        typical = 40 * int(source.highest) * math.isqrt(weights[0].size)
        if sums is INT64:
            fused = _make_wide_stage(rng, source, filters, typical)
        else:
            fused = _make_stage(rng, INT32, source, next(variants), filters, typical)
        for stage in (None, fused):
            padding = pick(rng, [offset, other])
            op = Convolution(source, offset, padding, weights, groups, down, across, sums, stage)
            count = images * down.outputs * across.outputs * filters
            label = f"{images} x {source} to {sums}, {shape}, {down}, {across}"
            yield label, op, Chunk(0, count, x, output_of(op.target, count))


def _wide(rng, small):
    for columns, target in [(1, INT16), (3, INT8), (203, dtypes.UINT16), (1500, INT16)]:
        for typical in (300, 2**20, 2**40):
            op, count = _make_wide_stage(rng, target, columns, typical), pick(rng, LENGTHS) + 3000
            data = rng.integers(-typical, typical, count) << rng.choice([0, 0, 0, 22], count)
            yield f"{columns} columns", op, Chunk(5, count, data, output_of(target, count))
    for i, (rows, columns, depth) in enumerate([(1, 1, 1), (3, 5, 0), (70, 35, 67), (9, 3, 4500)]):
        b_type = (INT8, UINT8)[i % 2]
        a, b = integers(rng, INT16, rows * depth), integers(rng, b_type, depth * columns)
        b_offset = integers(rng, b_type, columns).astype(np.int32)
        if depth > 1000:  # far beyond int32
            a[:], b[:], b_offset[:] = INT16.lowest, b_type.highest, b_type.lowest
        b = Memory(b_type, (columns, depth) if i % 2 else (depth, columns), b)
        for stage in (None, _make_wide_stage(rng, INT16, columns, 2**20 * math.isqrt(depth + 1))):
            op = Product(INT16, int(integers(rng, INT16, 1)[0]), b, bool(i % 2), b_offset, stage)
            out = output_of(INT16 if stage else INT64, rows * columns)
            yield f"{rows}x{depth}x{columns}", op, Chunk(3 * columns, rows * columns, a, out)


GROUPS = {
    "cast": _cast,
    "quantize": _quantize,
    "fit": _fit,
    "dequantize": _dequantize,
    "ranges": _ranges,
    "costs": _costs,
    "histogram": _histogram,
    "stage": _stage,
    "product": _product,
    "ggml": _ggml,
    "convolution": _convolution,
    "wide": _wide,
    "signed and weighted": _signed_and_weighted,
}
CORE_GROUPS = GROUPS | {"tile": tiles}  # GPTQ rounds on the host, so OpenCL has no such kernel
