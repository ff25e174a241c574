"""The table behind `--match`. A runtime is one row of switches."""

from __future__ import annotations

from collections.abc import Callable
from enum import Flag, auto
from typing import NamedTuple, get_args

from qtool.errors import InputError
from qtool.ops import requantize as rq
from qtool.ops.gemm import Variant
from qtool.ops.rule import Rule
from qtool.types.dtype import DType
from qtool.types.table import INT8, INT16, INT32, QUANTIZED_TYPES, UINT8, UINT16

BYTES = (UINT8, INT8)
ONNX_TYPES = tuple(row for row in QUANTIZED_TYPES if row.bits < 32 and not row.block_size)
EVEN, AWAY, EVEN_RECIPROCAL = Rule(), Rule(rounding="half-away"), Rule(reciprocal=True)
EVEN_BEFORE = Rule(reciprocal=True, offset="before")


class Library(Flag):
    """A set of kernels. Each of an operator's rules in `graph/` says which sets follow it."""

    MICRO = auto()  # TFLite Micro's, where they differ from LiteRT's reference kernels
    REFERENCE = auto()
    OPTIMISED = auto()
    XNNPACK = auto()
    ONNX = auto()  # ONNX Runtime's, for the CPU
    MICRO_2026_09 = auto()  # TFLite Micro up to that month, where it differs from today's
    REFERENCE_2_3 = auto()  # likewise, LiteRT's reference kernels up to that version
    CMSIS_NN = auto()  # where it differs from the TFLite Micro that calls it
    TOSA = auto()


TFLITE = (Library.MICRO, Library.REFERENCE)
TFLITE_2026_09 = (Library.MICRO_2026_09, *TFLITE)
WITH_CMSIS_NN = (Library.CMSIS_NN, *TFLITE_2026_09)
LITERT_OPT = (Library.OPTIMISED, Library.REFERENCE)


class Runtime(NamedTuple):
    name: str
    checked: str  # the version whose outputs this row reproduces
    quantize: Rule | None = None
    per_axis: Rule | None = None
    types: tuple[DType, ...] = BYTES  # of quantize
    blocks: bool = False
    negative_scales: bool = False  # whether its quantize and dequantize take them
    requantize: rq.Requantize | None = None
    distribute: bool = False  # see Dequantize
    stages: tuple[Variant, ...] = ()  # the first is its default
    stage_types: tuple[DType, ...] = (*BYTES, INT16)
    float64_multiplier: bool = False
    wide_stage: Variant | None = None  # for int64 accumulators; see WideStage
    onnx_cast: bool = False  # whether it defines cast, which is then ONNX's
    lanes: int | None = None  # the last `length mod lanes` values of a row take a scalar path
    not_copied: str = ""
    layers: tuple[Library, ...] = ()  # for `trace`: a layer goes to the first that takes it
    untraced: tuple[DType, ...] = ()  # the types of layers that none of them takes

    @property
    def label(self) -> str | None:
        """What reports give as `match`."""
        return self.name if self.checked else None


# fmt: off
DEFAULT = Runtime(
    "default", "", EVEN, EVEN, blocks=True, requantize=rq.THROUGH_FLOAT,
    stages=("float", "double", "integer"), stage_types=(*BYTES, INT16, UINT16),
    wide_stage="single")

RUNTIMES = {row.name: row for row in [
    Runtime("armnn", "Arm NN 23.08, CpuRef", AWAY, AWAY, (*BYTES, INT16),
            requantize=rq.THROUGH_FLOAT),
    Runtime("acl-cl", "Compute Library 24.11, its OpenCL kernels run on PoCL", EVEN,
            types=(*BYTES, UINT16), requantize=rq.ACL_CL, stages=("double", "integer", "float"),
            not_copied="a Mali GPU's inexact division"),
    Runtime("acl-neon", "Compute Library 24.11, aarch64", EVEN_RECIPROCAL,
            types=(*BYTES, UINT16), requantize=rq.ACL_NEON, stages=("double", "integer"),
            lanes=16, not_copied="scalar tails"),
    Runtime("acl-neon-20.08", "Compute Library 20.08, aarch64", EVEN_BEFORE,
            types=(*BYTES, UINT16), requantize=rq.ACL_20_08, stages=("double", "integer"),
            lanes=16, not_copied="scalar tails; its zero for M < 1e-5"),
    Runtime("onnxruntime", "ONNX Runtime 1.32.0; float4 by ONNX's node tests", EVEN, EVEN,
            ONNX_TYPES, blocks=True, negative_scales=True, requantize=rq.THROUGH_FLOAT,
            stages=("float-even",), stage_types=BYTES, onnx_cast=True, layers=(Library.ONNX,),
            not_copied="its product's 16-bit saturation on CPUs without VNNI"),
    Runtime("tflite", "TFLite Micro of 2026-10-23; LiteRT 2.4.1 reference kernels", AWAY, AWAY,
            (*BYTES, INT16), requantize=rq.DOUBLE, stages=("double",), float64_multiplier=True,
            wide_stage="single", layers=TFLITE),
    Runtime("tflite-2026.09", "TFLite Micro of 2026-09-30, in trace only",
            layers=TFLITE_2026_09),
    Runtime("tflite-single", "TFLite Micro 90b983c2, single rounding", AWAY, AWAY,
            (*BYTES, INT16), stages=("single",), float64_multiplier=True,
            wide_stage="single", layers=TFLITE),
    Runtime("cmsis-nn", "CMSIS-NN 4ab83cc3 in TFLite Micro 90b983c2, as plain C",
            stages=("double",), stage_types=(INT8, INT16), float64_multiplier=True,
            wide_stage="single", layers=WITH_CMSIS_NN),
    Runtime("cmsis-nn-single", "CMSIS-NN bfc54edb, its scalar arithmetic with single rounding",
            stages=("single",), stage_types=(INT8, INT16), float64_multiplier=True,
            wide_stage="single", layers=WITH_CMSIS_NN),
    Runtime("tosa", "TOSA's reference model 2026.11 and converter 2026.2, in trace only",
            layers=(Library.TOSA,), untraced=(UINT8, INT16)),
    Runtime("litert-ref", "LiteRT 2.4.1, reference fully-connected", AWAY, AWAY,
            (*BYTES, INT16), requantize=rq.DOUBLE, stages=("float64",), float64_multiplier=True,
            wide_stage="float64", layers=(Library.REFERENCE,)),
    Runtime("litert-ref-2.3", "LiteRT 2.3.0 reference kernels, in trace only",
            layers=(Library.REFERENCE_2_3, Library.REFERENCE)),
    Runtime("litert-opt", "LiteRT 2.4.1 on x86, fitted to its outputs", EVEN_RECIPROCAL, AWAY,
            (*BYTES, INT16), requantize=rq.DOUBLE_UP, distribute=True, stages=("double-up",),
            float64_multiplier=True, wide_stage="float64", layers=LITERT_OPT,
            not_copied="scalar tails, except in trace"),
    Runtime("xnnpack", "XNNPACK in LiteRT 2.4.1, fitted to its outputs", EVEN_RECIPROCAL,
            requantize=rq.XNNPACK, stages=("float-even",), stage_types=BYTES,
            layers=(Library.XNNPACK, *LITERT_OPT)),
    Runtime("torch", "PyTorch 2.13.0 on x86, fitted to its outputs",
            Rule(reciprocal=True, offset="fused"), EVEN_BEFORE, (*BYTES, INT32)),
    Runtime("gemmlowp", "gemmlowp e844ffd", stages=("double", "integer-away")),
]}
# fmt: on

for _row in (DEFAULT, *RUNTIMES.values()):
    _rules = [rule for rule in (_row.quantize, _row.per_axis) if rule]
    assert {*_row.stages, _row.wide_stage} <= {*get_args(Variant), None}, _row.name
    assert all(rule.is_known for rule in _rules), _row.name

ALIASES = {"onnx": "onnxruntime", "tflite-micro": "tflite"}


def lookup(name: str | None) -> Runtime:
    if name is None:
        return DEFAULT
    key = name.strip().lower()
    if ALIASES.get(key, key) not in RUNTIMES:
        raise InputError(f"--match knows no runtime {name!r}: choose from {', '.join(RUNTIMES)}")
    return RUNTIMES[ALIASES.get(key, key)]


def require(runtime: Runtime, what: str, has: Callable[[Runtime], object]) -> None:
    """Refuse what the runtime lacks, naming those that have it."""
    if runtime is not DEFAULT and not has(runtime):
        others = ", ".join(row.name for row in RUNTIMES.values() if has(row))
        way_out = f"these do: {others}" if others else "no runtime does, so leave out --match"
        raise InputError(f"--match {runtime.name} defines no {what}; {way_out}")
