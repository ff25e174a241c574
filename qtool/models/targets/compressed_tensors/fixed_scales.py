"""The scales of activations that are stored in the checkpoint: of inputs, and of the KV cache.

Each follows from the largest magnitude that was observed, which gets the largest code.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qtool.arrays import Memory
from qtool.errors import InputError
from qtool.models.calibration.lookup import ModelStatistics
from qtool.models.model import Model
from qtool.models.names import WEIGHT
from qtool.models.schemes import Scheme
from qtool.types.table import E4M3, FLOAT32, NVFP4

KEY_SCALE, VALUE_SCALE = ".k_scale", ".v_scale"
_MAKES_KEYS = re.compile(r".*\.(k_proj|kv_b_proj|qkv_proj|query_key_value)\.weight")


class FixedScale(NamedTuple):
    origin: str  # the tensor whose shard it joins
    values: Memory


def fixed_scales(
    model: Model, schemes: Mapping[str, Scheme], kv_cache: bool, statistics: ModelStatistics | None
) -> dict[str, FixedScale]:
    """Return the tensors that these weights' schemes need, and the cache if it is quantized.

    Without statistics the plan is only checked, and made again once the model has been run.
    """
    scales = {}
    for name in (name for name, scheme in schemes.items() if scheme.fixed):
        module, largest = name.removesuffix(WEIGHT), _largest_input(model, name, statistics)
        if schemes[name].inputs is NVFP4:  # a divisor, as that of the weights is
            divisor = NVFP4.highest * E4M3.highest / largest
            scales[f"{module}.input_global_scale"] = FixedScale(name, _single(divisor))
        else:
            scales[f"{module}.input_scale"] = FixedScale(name, _single(largest / E4M3.highest))
    if not kv_cache:
        return scales
    weight_in = {name.rsplit(".", 2)[0]: name for name in model.source.entries}
    for module, ranges in _cache_ranges(model, statistics).items():
        # Latent attention caches the input of this layer in place of both keys and values.
        if (expansion := f"{module}.kv_b_proj{WEIGHT}") in model.source.entries:
            largest = max(ranges[0], _largest_input(model, expansion, statistics))
            ranges = largest, largest
        for suffix, largest in zip((KEY_SCALE, VALUE_SCALE), ranges, strict=True):
            scale = _single((largest or 1.0) / E4M3.highest)
            scales[module + suffix] = FixedScale(weight_in.get(module, module), scale)
    return scales


def _largest_input(model: Model, name: str, statistics: ModelStatistics | None) -> float:
    largest = statistics.largest_input(model.source.entries[name]) if statistics else 0.0
    if statistics and largest is None:
        raise _lacking(statistics, f"range for the inputs of {name!r}")
    return largest or 1.0


def _cache_ranges(
    model: Model, statistics: ModelStatistics | None
) -> dict[str, tuple[float, float]]:
    if statistics is None:
        keys = [name for name in model.source.entries if _MAKES_KEYS.fullmatch(name)]
        return {name.rsplit(".", 2)[0]: (1.0, 1.0) for name in keys}
    if ranges := statistics.cache_ranges():
        return ranges
    raise _lacking(statistics, "ranges of keys and values")


def _single(scale: float) -> Memory:
    if not 0 < scale < np.finfo(np.float32).max:
        raise InputError("the statistics hold a range that is not finite: collect them again")
    return Memory.of(np.array([scale], np.float32), FLOAT32)


def _lacking(statistics: ModelStatistics, what: str) -> InputError:
    return InputError(
        f"{statistics.label} has no {what}: it comes from llama-imatrix or an older qtool, or "
        "transformers does not run that part on text. Leave out --activations, or use a scheme "
        "such as FP8_DYNAMIC, without --kv-cache"
    )
