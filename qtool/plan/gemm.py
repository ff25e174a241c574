"""Plans requantize-gemm: its operands, their stored parameters, and the result's shape."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from qtool.arrays import Entry, Header, Memory, Reader
from qtool.errors import InputError
from qtool.ops import runtimes
from qtool.ops.gemm import Product, Stage, WideStage, accumulator_of
from qtool.plan import parameters
from qtool.plan.batches import Batches
from qtool.plan.job import Job, Planner
from qtool.plan.options import GEMM_TYPES, GemmOptions
from qtool.plan.parsing import Numbers, as_reader, refuse_unused
from qtool.plan.stage import Operands, plan_stage
from qtool.types import table as dtypes
from qtool.types.dtype import DType, NDArray, Shape
from qtool.types.grid import PER_TENSOR, Granularity
from qtool.types.table import FLOAT32, INT16, INT32, INT64, UINT8

LEFT_SHIFT = "a negative --shift is to the left here; TFLite's sign is the opposite"
WIDE_RULE = (
    "int64 accumulators take the 64-bit rule of 16x8 models: for the rule of 8-bit ones, make "
    "them int32 with qtool cast"
)
ACCUMULATORS = (INT32, INT64)


@dataclass(frozen=True, eq=False, kw_only=True)
class GemmJob(Job):
    """A product's `op` holds the first of B's matrices."""

    op: Stage | Product
    batches: Batches | None = None

    def rule(self) -> object:
        stage = self.op.stage if isinstance(self.op, Product) else self.op
        return stage and (stage.variant, stage.multiplier.tobytes(), stage.shift.tobytes())


class GemmPlanner(Planner):
    def __init__(self, options: GemmOptions) -> None:
        self.options, self.runtime = options, runtimes.lookup(options.match)
        self.dtype = None if options.dtype is None else dtypes.parse(options.dtype, GEMM_TYPES)
        if dtypes.named_symmetry(options.dtype) and options.offset is not None:
            parameters.integers(options.offset, (), "--offset", 0, 0)
        scales = options.a_scale, options.b_scale, options.scale
        if options.multiplier is not None and all(scale is not None for scale in scales):
            raise InputError(
                "--multiplier replaces --a-scale, --b-scale and --scale: give one or the other"
            )
        if options.b is None:
            reason = "needs two inputs, A and B"
            refuse_unused(reason, a_offset=options.a_offset, b_offset=options.b_offset)
            refuse_unused(reason, transpose_b=options.transpose_b or None)
            if self.dtype in ACCUMULATORS:
                raise InputError(f"--dtype {self.dtype} {reason}")
        elif self.dtype in ACCUMULATORS:
            names = ("stage", "multiplier", "shift", "scale", "bias", "offset", "min", "max")
            reason = (
                f"belongs to the output stage, which --dtype {self.dtype} leaves to a second step"
            )
            refuse_unused(reason, **{name: getattr(options, name) for name in names})
            runtimes.require(self.runtime, "product", lambda r: r.stages)

    def accepts(self, entry: Entry[Reader]) -> bool:
        """Say whether a tensor is taken unasked.

        One of int16 or int64 is often no codes, so it must be named.
        """
        return entry.values.dtype in (runtimes.BYTES if self.options.b else (INT32,))

    def plan(self, entry: Entry[Reader]) -> Job:
        if not (self.accepts(entry) or entry.values.dtype is (INT16 if self.options.b else INT64)):
            wanted = "accumulators must be int32 or int64"
            wanted = "A must be int8, uint8 or int16" if self.options.b else wanted
            raise InputError(f"{wanted}, not {entry.values.dtype}; see qtool cast, or quantize")
        return self._product(entry, self.options.b) if self.options.b else self._stage_alone(entry)

    def _stage_alone(self, entry: Entry[Reader]) -> Job:
        shape, stored = entry.values.shape, entry.parameters
        if "scale" in stored and "b_scale" not in stored:  # the product of the two is all we know
            _require_granularity(entry, "the accumulators", len(shape) - 1)
            stored = {"a_scale": Memory.of(1, FLOAT32), "b_scale": stored["scale"]}
        columns = shape[-1] if shape else 1
        operands = self._operands(stored.get("a_scale"), stored.get("b_scale"), columns)
        sums = entry.values.dtype
        dtype = self.dtype or (INT16 if sums is INT64 else UINT8)
        stage = plan_stage(self.options, dtype, columns, operands, sums)
        return self._job(entry, shape, stage, operands)

    def _product(self, a: Entry[Reader], b: Entry[Reader]) -> Job:
        options, rank = self.options, len(b.values.shape)
        if b.values.dtype not in runtimes.BYTES or rank < 2:
            found = f"{b.values.dtype} {list(b.values.shape)}"
            raise InputError(f"B must be an int8 or uint8 matrix, not {found}")
        depth, columns = b.values.shape[-2:][:: -1 if options.transpose_b else 1]
        if a.values.shape[-1:] != (depth,):
            layout = "[N, K]" if options.transpose_b else "[K, N] (--transpose-b takes [N, K])"
            raise InputError(
                f"A is {list(a.values.shape)} and B is {list(b.values.shape)}, but they must be "
                f"[..., M, K] and {layout}"
            )
        batches = Batches(a.values.shape, b.values)
        _require_granularity(a, "A", None)
        _require_granularity(b, "B", rank - (2 if options.transpose_b else 1))
        operands = self._operands(a.parameters.get("scale"), b.parameters.get("scale"), columns)
        a_offset = _offsets(options.a_offset, a, (), "--a-offset")
        b_offset = np.broadcast_to(_offsets(options.b_offset, b, (columns,), "--b-offset"), columns)
        dtype, sums = self.dtype or a.values.dtype, accumulator_of(a.values.dtype)
        if dtype in ACCUMULATORS and dtype is not sums:
            raise InputError(
                f"the accumulators of {a.values.dtype} A are {sums}: use --dtype {sums}"
            )
        stage = None if dtype is sums else plan_stage(options, dtype, columns, operands, sums)
        right = batches.b_matrix(0), options.transpose_b, b_offset.astype(np.int32)
        op = Product(a.values.dtype, int(a_offset), *right, stage)
        return replace(self._job(a, (*batches.shape, columns), op, operands), batches=batches)

    def _operands(self, a: Numbers | None, b: Numbers | None, columns: int) -> Operands:
        given_a, given_b = self.options.a_scale, self.options.b_scale
        a, a_name = (a, "A's stored scale") if given_a is None else (given_a, "--a-scale")
        b, b_name = (b, "B's stored scale") if given_b is None else (given_b, "--b-scale")
        shape = () if b is None or as_reader(b, b_name).size == 1 else (columns,)
        return Operands(
            None if a is None else parameters.scales(a, (), a_name).values(),
            None if b is None else parameters.scales(b, shape, b_name).values(),
        )

    def _job(
        self, source: Entry[Reader], shape: Shape, op: Stage | Product, operands: Operands
    ) -> GemmJob:
        stage = op.stage if isinstance(op, Product) else op
        shape = _reshaped(shape, self.options.output_3d_depth)
        sums = op.accumulator if isinstance(op, Product) else op.source
        stored = self._stage_parameters(stage) if stage else {}
        if not stage and sums.quantized:
            stored = _accumulator_parameters(operands)
        shifts_left = stage and self.options.shift is not None and (stage.shift < 0).any()
        warnings = [LEFT_SHIFT] if shifts_left and self.runtime.float64_multiplier else []
        if isinstance(op, WideStage) and op.target is not INT16:
            warnings.append(WIDE_RULE)
        per_column = "scale" in stored and stored["scale"].shape != ()
        grain = Granularity(axis=len(shape) - 1) if per_column else PER_TENSOR
        result = Entry(source.name, Header(stage.target if stage else sums, shape), grain, stored)
        return GemmJob(
            source=source,
            result=result,
            given=stored,
            granularity=grain,
            op=op,
            ops=(op,) if result.values.size else (),
            match=self.runtime.label,
            warnings=tuple(warnings),
        )

    def _stage_parameters(self, stage: Stage) -> dict[str, Reader]:
        if self.options.scale is None:
            return {}
        scale = parameters.scales(self.options.scale, (), "--scale")
        return {"scale": scale, "offset": Memory.of(stage.offset, stage.target)}


def _accumulator_parameters(operands: Operands) -> dict[str, Reader]:
    """Return what is stored with accumulators.

    Both scales let a later stage equal the fused one, and their product serves to dequantize.
    """
    a, b = operands
    if a is None or b is None:
        return {}
    with np.errstate(all="ignore"):
        scale = parameters.scales(a * b, b.shape, "a_scale * b_scale")
    given = {"a_scale": Memory.of(a, FLOAT32), "b_scale": Memory.of(b, FLOAT32)}
    return {"scale": scale, "offset": Memory.of(0, INT32), **given}


def _offsets(given: Numbers | None, entry: Entry[Reader], shape: Shape, option: str) -> NDArray:
    codes: DType = entry.values.dtype
    values = entry.parameters.get("offset", 0) if given is None else given
    return parameters.offsets(values, shape, option, codes).values()


def _require_granularity(entry: Entry[Reader], name: str, axis: int | None) -> None:
    if entry.granularity not in (PER_TENSOR, Granularity(axis=axis)):
        wanted = "one scale" if axis is None else f"one scale, or one per column (--axis {axis})"
        raise InputError(
            f"{name}: the scales are {entry.granularity}, but a product needs {wanted}"
        )


def _reshaped(shape: Shape, depth: int) -> Shape:
    if depth == 1:
        return shape
    if depth < 1 or len(shape) < 2 or shape[-2] % depth:
        raise InputError(
            f"--output-3d-depth {depth} must divide M, and the result is {list(shape)}"
        )
    return (*shape[:-2], depth, shape[-2] // depth, shape[-1])
