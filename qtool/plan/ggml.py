"""Plans quantize to ggml's types, which leave no choices but the importance of each column."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields

from qtool.arrays import Entry, Header, Reader
from qtool.errors import InputError
from qtool.ops.base import Loading, Op
from qtool.ops.ggml import DecodeBlocks, EncodeBlocks
from qtool.plan.codes import WIDEN, CodesJob, CodesPlanner, Feed
from qtool.plan.dequantize import QUANTIZED_AGAIN
from qtool.plan.options import QuantizeOptions
from qtool.plan.parsing import flag_of
from qtool.types import table as dtypes
from qtool.types.ggml import GGML_TYPES, GgmlType
from qtool.types.table import FLOAT32, FLOAT64

APPLICABLE = (
    "dtype",
    "calibrate",
    "statistics",
    "importance",
    "products",
    "input_scale",
    "input_offset",
    "nan",
    "fake",
    "fake_dtype",
    "stats",
    "min_sqnr",
)


@dataclass(frozen=True, eq=False, kw_only=True)
class GgmlJob(CodesJob):
    """`importance` has one row, or one for each matrix of a stack of experts."""

    op: EncodeBlocks
    restore: tuple[Op, ...]  # with `fake`, the ops that lead from the blocks back to floats


class GgmlPlanner(CodesPlanner):
    dtype: GgmlType

    def __init__(self, options: QuantizeOptions) -> None:
        dtype = dtypes.parse(options.dtype, [*GGML_TYPES])
        assert isinstance(dtype, GgmlType)
        for option in fields(options):
            value = getattr(options, option.name)
            if option.name not in APPLICABLE and value is not option.default:
                name = "asymmetric" if option.name == "symmetric" and not value else option.name
                name = f"no_{name}" if name == "signed_scales" and not value else name
                raise InputError(
                    f"{flag_of(name)} does not apply to {dtype}, which chooses its own scales for "
                    f"every {dtype.group} values of a row, as llama-quantize does"
                )
        super().__init__(options)
        weighted_search = self.method.searches and self.has_statistics
        if options.calibrate and not (self.method.choose_codes or weighted_search):
            raise InputError(
                f"--calibrate {self.method.name} does not apply to {dtype}, which chooses its own "
                f"scales for every {dtype.group} values of a row, as llama-quantize does: "
                "leave it out"
            )
        self.dtype, self.weighs = dtype, dtype.takes_importance

    def by_default(self, entry: Entry[Reader]) -> bool:
        return self.is_meant(entry) and len(entry.values.shape) >= 2

    def accepts(self, entry: Entry[Reader]) -> bool:
        return self.is_readable(entry) and bool(entry.values.shape)

    def job(
        self, entry: Entry[Reader], peers: Sequence[Entry[Reader]], importance: Reader | None
    ) -> GgmlJob:
        options, source, shape = self.options, entry.values.dtype, entry.values.shape
        decoder = self.decoder_of(entry)
        feed = Feed(entry, Loading(FLOAT32 if decoder else source), decoder)
        self.dtype.check_rows(shape)
        if not (self.weighs or self.stats):
            importance = None
        op = EncodeBlocks(feed.loading.dtype, self.dtype, bool(importance), self.stats)

        result = (options.fake_dtype or feed.loading.dtype) if options.fake else self.dtype
        restore: tuple[Op, ...] = ()
        if result is FLOAT64:
            restore = (DecodeBlocks(self.dtype, FLOAT32), WIDEN)
        elif options.fake:
            restore = (DecodeBlocks(self.dtype, result),)
        return GgmlJob(
            source=entry,
            result=Entry(entry.name, Header(result, shape)),
            ops=(op, *restore, *(decoder.ops if decoder else ())),
            warnings=tuple(dict.fromkeys([*decoder.warnings, QUANTIZED_AGAIN] if decoder else [])),
            measures_error=self.stats,
            min_sqnr=options.min_sqnr,
            feed=feed,
            op=op,
            restore=restore,
            importance=importance,
            zero_nan=self.zero_nan,
        )
