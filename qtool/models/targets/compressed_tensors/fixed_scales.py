"""The scales of activations that are stored in the checkpoint: of inputs, and of the KV cache.

Each follows from the largest magnitude that was observed, which gets the largest code.
"""

from __future__ import annotations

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


class FixedScale(NamedTuple):
    origin: str  # the tensor whose shard it joins
    values: Memory


def fixed_scales(
    model: Model, schemes: Mapping[str, Scheme], kv_cache: bool, statistics: object
) -> dict[str, FixedScale]:
    """Return the tensors that these weights' schemes need, and the cache if it is quantized."""
    fixed = {name: scheme for name, scheme in schemes.items() if scheme.fixed}
    if not (fixed or kv_cache):
        return {}
    if not isinstance(statistics, ModelStatistics):
        raise InputError("fixed scales for activations need --activations, from qtool observe")
    scales = {}
    for name, scheme in fixed.items():
        largest = statistics.largest_input(model.source.entries[name])
        if largest is None:
            raise _lacking(statistics, f"range for the inputs of {name!r}")
        module, largest = name.removesuffix(WEIGHT), largest or 1.0
        if scheme.inputs is NVFP4:  # a divisor, as that of the weights is
            divisor = NVFP4.highest * E4M3.highest / largest
            scales[f"{module}.input_global_scale"] = FixedScale(name, _single(divisor))
        else:
            scales[f"{module}.input_scale"] = FixedScale(name, _single(largest / E4M3.highest))
    return scales | _cache_scales(model, statistics) if kv_cache else scales


def _cache_scales(model: Model, statistics: ModelStatistics) -> dict[str, FixedScale]:
    ranges, scales = statistics.cache_ranges(), {}
    if not ranges:
        raise _lacking(statistics, "ranges of keys and values")
    weight_in = {name.rsplit(".", 2)[0]: name for name in model.source.entries}
    for module, both in ranges.items():
        for suffix, largest in zip((KEY_SCALE, VALUE_SCALE), both, strict=True):
            scale = _single((largest or 1.0) / E4M3.highest)
            scales[module + suffix] = FixedScale(weight_in.get(module, module), scale)
    return scales


def _single(scale: float) -> Memory:
    if not 0 < scale < np.finfo(np.float32).max:
        raise InputError("the statistics hold a range that is not finite: collect them again")
    return Memory.of(np.array([scale], np.float32), FLOAT32)


def _lacking(statistics: ModelStatistics, what: str) -> InputError:
    return InputError(
        f"{statistics.label} has no {what}: run this version's qtool observe on the checkpoint"
    )
