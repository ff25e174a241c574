"""ggml's tensor types, by the numbers that a GGUF file gives them."""

from qtool.types import table
from qtool.types.dtype import DType
from qtool.types.ggml import EVERY_GGML_TYPE

NUMBERS: dict[DType, int] = {
    table.FLOAT32: 0,
    table.FLOAT16: 1,
    table.FLOAT64: 28,
    table.BFLOAT16: 30,
    table.INT8: 24,
    table.INT16: 25,
    table.INT32: 26,
    table.INT64: 27,
    table.E4M3: 43,
    **{row: row.number for row in EVERY_GGML_TYPE},
}
DTYPES = {number: dtype for dtype, number in NUMBERS.items()}
