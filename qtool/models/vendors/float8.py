"""`quant_method: fp8`: float8 codes under the weight's own name, and a multiplier beside them.

The multiplier is `NAME_scale_inv` or `NAME_scale`. There is one for the tensor, for each row, for
each expert, or for each tile of `weight_block_size`; the tiles at the edges may be partial.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from qtool.arrays import Entry, Reader
from qtool.formats.record import Retyped
from qtool.models.vendors.parts import Config, StoredWeight, Tensors, Unread, damaged, stems
from qtool.models.views import Mapped
from qtool.types.dtype import NDArray, Shape
from qtool.types.grid import PER_TENSOR, Granularity
from qtool.types.table import E8M0, FLOAT32, SCALE_TYPES, UINT8

SUFFIXES = ("_scale_inv", "_scale")


def weights(tensors: Tensors, config: Config) -> Iterator[StoredWeight]:
    if config.get("expert_dtype", "fp8") != "fp8":
        raise Unread(f"it reads float8 experts, not {config['expert_dtype']!r:.20}")
    tile = _tile(config.get("weight_block_size"))
    for name in stems(tensors, "_scale_inv"):
        if name not in tensors or not is_float8(tensors[name]):
            raise damaged(f"{name + '_scale_inv'!r} has no float8 tensor {name!r} beside it")
    for name, codes in tensors.items():
        if not is_float8(codes):
            continue
        scale_name = next((name + end for end in SUFFIXES if name + end in tensors), None)
        if scale_name is None:
            raise damaged(f"{name + '_scale_inv'!r}, the scale of a float8 tensor, is missing")
        scale = tensors[scale_name]
        grain = _granularity(codes.shape, scale.shape, tile)
        if grain is None or scale.dtype not in (*SCALE_TYPES, E8M0, UINT8):
            tiles = f" in {Granularity(None, tile)}" if tile else ""
            raise damaged(
                f"{scale_name!r} is {scale.dtype} {list(scale.shape)}, and cannot be the scale "
                f"of {list(codes.shape)}{tiles}"
            )
        yield StoredWeight(_entry(name, codes, scale, grain), [name, scale_name])


def modelopt_weights(tensors: Tensors, config: Config) -> Iterator[StoredWeight]:
    """NVIDIA's Model Optimizer stores float8 in the same way, and has settings of its own."""
    settings = config.get("quantization", config)
    algorithm = settings.get("quant_algo") if isinstance(settings, Mapping) else None
    if algorithm not in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        raise Unread(f"it reads the quant_algo FP8, not {algorithm!r:.40}")
    return weights(tensors, {})


def weights_without_config(tensors: Tensors) -> Iterator[StoredWeight]:
    """Nothing says that these are quantized, so a pair that does not fit exactly is left apart."""
    for module in stems(tensors, ".weight_scale"):
        name, scale_name = f"{module}.weight", f"{module}.weight_scale"
        codes, scale = tensors.get(name), tensors[scale_name]
        if codes and is_float8(codes) and scale.dtype in SCALE_TYPES:
            has_more = any(name + end in tensors for end in ("_scale_2", "_global_scale"))
            grain = _granularity(codes.shape, scale.shape, None)
            if grain is not None and not has_more:
                yield StoredWeight(_entry(name, codes, scale, grain), [name, scale_name])


def is_float8(tensor: Reader) -> bool:
    return tensor.dtype.is_float and tensor.dtype.quantized and tensor.dtype.bits == 8


def _tile(given: object) -> tuple[int, int] | None:
    match given:
        case None:
            return None
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise damaged(f"its weight_block_size is {given!r:.40}")


def _granularity(shape: Shape, scales: Shape, tile: tuple[int, int] | None) -> Granularity | None:
    """Return the granularity that has scales of this shape, if any has."""
    if tile and len(shape) > 1 and Granularity(None, tile).scale_shape(shape) == scales:
        return Granularity(None, tile)
    if set(scales) <= {1}:
        return PER_TENSOR
    if len(shape) > 1 and scales[0] == shape[0] and set(scales[1:]) <= {1}:
        return Granularity(axis=0)
    if len(shape) > 2 and scales == (*shape[:-1], 1) and shape[-1]:  # each row of each expert
        return Granularity(None, shape[-1], len(shape) - 1)
    return None


def _entry(name: str, codes: Reader, scale: Reader, grain: Granularity) -> Entry[Reader]:
    shape = grain.scale_shape(codes.shape)
    if scale.dtype in SCALE_TYPES:
        scale = scale if scale.shape == shape else Retyped(scale.dtype, shape, scale)
    else:
        scale = Mapped(FLOAT32, shape, scale, _powers_of_two)
    return Entry(name, codes, grain, {"scale": scale})


def _powers_of_two(exponents: NDArray) -> NDArray:
    """Read the scales of `scale_fmt: ue8m0`, which stores each as its exponent plus 127."""
    return FLOAT32.encode(E8M0.decode(exponents, exponents.size))
