"""Layers, statistics and plain formulas for the tests of GPTQ and of a layer's output error."""

import numpy as np

import qtool
from qtool.arrays import Memory
from qtool.ops.products import keys_of
from qtool.plan.statistics import TensorStatistics
from qtool.types.ggml import GGML_TYPES
from qtool.types.table import FLOAT32, INT64

STORED = {
    "int4": {"dtype": "int4", "block_size": 32},
    "int4-signed": {
        "dtype": "int4",
        "block_size": 32,
        "signed_scales": True,
        "scale_dtype": "bfloat16",
    },
    "uint4": {"dtype": "uint4", "block_size": 64},
    "int4-down": {"dtype": "int4", "block_size": 2, "block_axis": 0},
    "int4-columns": {"dtype": "int4", "axis": 1},
    "int8": {"dtype": "int8", "axis": 0, "narrow_range": True},
    "uint8": {"dtype": "uint8"},
    "fp8": {"dtype": "fp8", "axis": 0},
    "fp8-tiles": {"dtype": "fp8", "block_size": (2, 128)},
    "nvfp4": {"dtype": "nvfp4"},
    "mxfp4": {"dtype": "mxfp4"},
}
CASES = STORED | {dtype.name: {"dtype": dtype.name} for dtype in GGML_TYPES if dtype.together == 1}
INT4 = STORED["int4"]


def layer(rows, width, seed=0):
    """Weights, and inputs that are correlated and of unequal size, as a model's are."""
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(4 * width, width // 8)) @ rng.normal(size=(width // 8, width))
    inputs = shared / np.sqrt(width // 8) + 0.3 * rng.normal(size=shared.shape)
    return rng.normal(size=(rows, width)).astype("f4"), inputs * rng.lognormal(0, 0.5, width)


def products_of(inputs):
    return (inputs.T @ inputs / len(inputs)).astype("f4")


def products_of_experts(inputs, experts):
    """The experts take the tokens in turn."""
    return np.array([products_of(inputs[first::experts]) for first in range(experts)])


def values_of(tensor):
    return np.asarray(qtool.dequantize(tensor), np.float64)


def output_sqnr(weights, restored, inputs):
    exact = weights.astype("f8") @ inputs.T
    return 10 * np.log10(np.square(exact).sum() / np.square(exact - restored @ inputs.T).sum())


def choices(tensor):
    """[code, row, column]: every value that each place could have with the tensor's scales."""
    entry = tensor._entry
    dtype, found = entry.values.dtype, []
    for code in range(1 << dtype.bits):
        codes = np.full(entry.values.size, code, np.uint8)
        level = dtype.element.decode(codes[:1])[0]
        if not np.isfinite(level) or (level == -128 and dtype.name in ("q8_0", "int8")):
            continue
        if dtype.self_scaled:
            blocks = dtype.packing.split(entry.values.data)
            data = dtype.packing.join(blocks._replace(codes=codes.reshape(blocks.codes.shape)))
        else:
            data = dtype.packing.pack(codes, dtype.bits).view(dtype.storage)
        constant = entry._replace(values=Memory(dtype, tensor.shape, data))
        found.append(values_of(qtool.Tensor(constant)))
    return np.array(found)


def plain_gptq(weights, products, allowed):
    """The published method, with our damping: column by column, by H's inverse, in float64."""
    weights, result = weights.astype("f8"), np.empty(weights.shape)
    squares = products.diagonal().astype("f8")
    inverse = np.linalg.inv(products + 0.1 * np.diag(squares + np.median(squares)))
    for column in np.argsort(-squares):
        nearest = np.abs(allowed[:, :, column] - weights[:, column]).argmin(axis=0)
        result[:, column] = allowed[nearest, np.arange(len(weights)), column]
        share = inverse[column] / inverse[column, column]
        weights -= np.outer(weights[:, column] - result[:, column], share)
        inverse -= np.outer(inverse[:, column], share)
    return result


class Observed:
    """A model's statistics, for one matrix whose rows were observed in the order `rows`."""

    label, has_products = "statistics", True

    def __init__(self, weights, products, gradients, rows, band):
        bands = [gradients[np.ix_(part, part)] for part in rows.reshape(-1, band)]
        self.of = lambda entry: TensorStatistics(
            Memory.of(products.diagonal(), FLOAT32),
            Memory.of(products[np.tril_indices(len(products))][None], FLOAT32),
            row_keys=Memory.of(keys_of(weights[rows])[None], INT64),
            gradients=Memory.of([[g[np.tril_indices(band)] for g in bands]], FLOAT32),
        )
