"""Plans dequantize, which also reads the quantized input of other operations."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qtool.arrays import Entry, Header, Reader
from qtool.errors import InputError
from qtool.ops import runtimes
from qtool.ops.base import Encoding
from qtool.ops.dequantize import Dequantize
from qtool.ops.ggml import DecodeBlocks
from qtool.plan import parameters
from qtool.plan.job import Job, Planner
from qtool.plan.options import DequantizeOptions
from qtool.plan.parsing import as_reader, granularity, refuse_unused
from qtool.types import table as dtypes
from qtool.types.dtype import Shape
from qtool.types.ggml import GgmlType
from qtool.types.grid import Granularity
from qtool.types.table import FLOAT32

QUANTIZED_AGAIN = (
    "it is quantized already, so the errors add up: the original floats would do better"
)


@dataclass(frozen=True, eq=False, kw_only=True)
class DequantizeJob(Job):
    """Its `given` parameters are the stored ones, or the user's in their place."""

    op: Dequantize | DecodeBlocks


class DequantizePlanner(Planner):
    def __init__(self, options: DequantizeOptions, for_quantize: bool = False) -> None:
        self.options, self.for_quantize = options, for_quantize
        self.prefix = "--input-" if for_quantize else "--"
        self.dtype = dtypes.parse(options.dtype or FLOAT32, dtypes.SCALE_TYPES)
        self.runtime = runtimes.lookup(options.match)
        self.granularity = granularity(options.axis, options.block_size, options.block_axis)

    def accepts(self, entry: Entry[Reader]) -> bool:
        given = self.options.scale is not None and entry.values.dtype.quantized
        return given or entry.quantized

    def plan(self, entry: Entry[Reader]) -> DequantizeJob:
        codes, shape, stored = entry.values.dtype, entry.values.shape, entry.parameters
        if isinstance(codes, GgmlType):
            return self._plan_blocks(entry, codes)
        if not codes.quantized:
            names = ", ".join(map(str, dtypes.QUANTIZED_TYPES))
            raise InputError(f"{codes} is not a quantized type ({names}); see qtool cast")
        if self.options.scale is None and "scale" not in stored:
            raise InputError(f"these {codes} values have no stored scale: give {self.prefix}scale")
        grain = self._granularity(entry)
        if codes.packed or codes.is_float or grain.block_size:
            what = f"dequantize of {codes}, {grain}"
            runtimes.require(
                self.runtime, what, lambda r: r.blocks and codes in (*r.types, dtypes.INT32)
            )

        scale, offset = self._parameters(entry, grain.scale_shape(shape))
        encoding = Encoding(codes, grain.grid(shape), scale.dtype, parameters.constant(offset))
        if codes.has_global_scale and self.options.scale is None:
            divisor = parameters.scales(stored["global_scale"], (), "the stored global scale")
            encoding = encoding._replace(global_scale=float(divisor.values()))
        op = Dequantize(encoding, self.dtype, self.runtime.distribute and grain.per_tensor)
        given, warnings = {"scale": scale, "offset": offset}, []
        if stored and grain != entry.granularity:
            warnings.append(f"the stored parameters are {entry.granularity}; using {grain}")
        for name, used in given.items():
            if getattr(self.options, name) is not None and not _same(used, stored.get(name)):
                warnings.append(f"{self.prefix}{name} overrides a different stored {name}")
        return DequantizeJob(
            source=entry,
            result=Entry(entry.name, Header(self.dtype, shape)),
            given=given,
            granularity=grain,
            op=op,
            ops=(op,),
            match=self.runtime.label,
            warnings=tuple(warnings),
        )

    def _plan_blocks(self, entry: Entry[Reader], codes: GgmlType) -> DequantizeJob:
        prefix, options = "input_" if self.for_quantize else "", vars(self.options)
        given = {prefix + name: value for name, value in options.items() if name != "dtype"}
        refuse_unused(f"does not apply to {codes}, whose scales lie in its blocks", **given)
        codes.check_rows(entry.values.shape)
        op = DecodeBlocks(codes, self.dtype)
        return DequantizeJob(
            source=entry,
            result=Entry(entry.name, Header(self.dtype, entry.values.shape)),
            op=op,
            ops=(op,),
            warnings=(QUANTIZED_AGAIN,) if self.for_quantize else (),
        )

    def _granularity(self, entry: Entry[Reader]) -> Granularity:
        given = self.options.scale
        one_scale = given is not None and as_reader(given, self.prefix + "scale").shape == ()
        if self.granularity == Granularity() and not one_scale:
            return entry.granularity
        return self.granularity.resolve(entry.values.shape)

    def _parameters(self, entry: Entry[Reader], shape: Shape) -> tuple[Reader, Reader]:
        options, stored, codes = self.options, entry.parameters, entry.values.dtype
        if options.scale is not None:
            flag = self.prefix + "scale"
            scale = parameters.scales(options.scale, shape, flag, positive=self.for_quantize)
        else:
            kept, what = stored["scale"].dtype, "the stored scale"
            kept = kept if kept in (*dtypes.SCALE_TYPES, codes.scale_dtype) else FLOAT32
            scale = parameters.scales(stored["scale"], shape, what, kept, positive=False)
        if options.offset is not None:
            return scale, parameters.offsets(options.offset, shape, self.prefix + "offset", codes)
        return scale, parameters.offsets(stored.get("offset", 0), shape, "the stored offset", codes)


def _same(used: Reader, stored: Reader | None) -> bool:
    if stored is None:
        return True
    alike = used.size == stored.size or 1 in (used.size, stored.size)
    return alike and bool(np.all(used.values().reshape(-1) == stored.values().reshape(-1)))
