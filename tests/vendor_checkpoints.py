"""Checkpoints as other programs store them, packed here from known codes without qtool's help.

Each maker gives the stored tensors of one weight, its `quantization_config`, and the weight's
values in float32.
"""

import json
from pathlib import Path

import ml_dtypes
import numpy as np

import qtool

E4M3 = ml_dtypes.float8_e4m3fn
FP4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(codes, bits, order=None):
    """Pack along the last axis. `order[i]` is the code that takes the i-th place of a word."""
    per_word = 32 // bits
    fields = codes.reshape(*codes.shape[:-1], -1, per_word).astype(np.uint32)
    places = enumerate(order or range(per_word))
    return sum(fields[..., code] << bits * place for place, code in places).view(np.int32)


def scales_of(rng, shape, dtype):
    """Of either sign, and the first is zero."""
    scales = rng.uniform(0.002, 0.02, shape) * rng.choice([-1, 1], shape)
    if scales.size > 1:
        scales.flat[0] = 0
    return np.asarray(scales, dtype)


def fp8(rng, module, shape, tile=(16, 32), scale_shape=None, suffix="_scale_inv", exponents=False):
    codes = (rng.standard_normal(shape) * 40).astype(E4M3)
    if tile:
        scale_shape = (*shape[:-2], -(-shape[-2] // tile[0]), -(-shape[-1] // tile[1]))
    each = stored = scales_of(rng, scale_shape, np.float32)
    if exponents:
        stored = rng.integers(115, 125, scale_shape, np.uint8)
        each = np.ldexp(np.float32(1), stored.astype(int) - 127)
    if tile:
        each = each.repeat(tile[0], -2).repeat(tile[1], -1)[..., : shape[-2], : shape[-1]]
    each = each.reshape(each.shape + (1,) * (len(shape) - each.ndim))
    tensors = {f"{module}.weight": codes, f"{module}.weight{suffix}": stored}
    config = {"quant_method": "fp8", "weight_block_size": tile}
    return tensors, config, codes.astype(np.float32) * each


def mxfp4(rng, module, shape, experts=3):
    codes = rng.integers(0, 16, (experts, *shape), np.uint8)
    scales = rng.integers(118, 124, (experts, shape[0], shape[1] // 32), np.uint8)
    blocks = (codes[..., ::2] | codes[..., 1::2] << 4).reshape(*scales.shape, 16)
    values = np.ldexp(FP4[codes], scales.astype(int).repeat(32, -1) - 127)
    tensors = {f"{module}.weight_blocks": blocks, f"{module}.weight_scales": scales}
    return tensors, {"quant_method": "mxfp4"}, values.transpose(0, 2, 1)


def integers(rng, shape, bits, size, shuffled=False):
    """Codes, zero points and scales, each with a row for each of N; g_idx; and the values."""
    g_idx = np.arange(shape[1], dtype=np.int32) // (shape[1] if size == -1 else size)
    per_group = (shape[0], g_idx[-1] + 1)
    g_idx = rng.permutation(g_idx) if shuffled else g_idx
    codes, zeros = (rng.integers(0, 1 << bits, lengths) for lengths in (shape, per_group))
    scales = scales_of(rng, per_group, np.float16)
    values = np.float32(codes - zeros[:, g_idx]) * np.float32(scales[:, g_idx])
    return codes, zeros, scales, g_idx, values


def gptq(rng, module, shape, bits=4, size=32, version="gptq", shuffled=False, with_g_idx=True):
    codes, zeros, scales, g_idx, values = integers(rng, shape, bits, size, shuffled)
    qzeros = words(zeros.T, bits)
    if version == "gptq":
        qzeros = qzeros - words(np.ones_like(zeros.T), bits)
    tensors = {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T}
    tensors |= {"g_idx": g_idx} if with_g_idx else {}
    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": shuffled}
    config["checkpoint_format"] = version
    return {f"{module}.{name}": array for name, array in tensors.items()}, config, values


def awq(rng, module, shape, bits=4, size=32):
    codes, zeros, scales, _, values = integers(rng, shape, bits, size)
    order = [0, 2, 4, 6, 1, 3, 5, 7] if bits == 4 else [0, 2, 1, 3]
    tensors = {
        f"{module}.qweight": words(codes.T, bits, order),
        f"{module}.qzeros": words(zeros.T, bits, order),
        f"{module}.scales": scales.T,
    }
    config = {"quant_method": "awq", "bits": bits, "group_size": size, "version": "GEMM"}
    return tensors, config, values


def compressed(rng, module, shape, bits=4, size=32):
    codes, zeros, scales, g_idx, values = integers(rng, shape, bits, size, shuffled=True)
    tensors = {
        f"{module}.weight_packed": words(codes, bits),
        f"{module}.weight_shape": np.int64(shape),
        f"{module}.weight_scale": scales,
        f"{module}.weight_zero_point": words(zeros.T, bits).T,
        f"{module}.weight_g_idx": g_idx,
    }
    weights = {"type": "int", "num_bits": bits, "strategy": "group", "group_size": size}
    group = {"targets": ["Linear"], "weights": weights | {"symmetric": False, "actorder": "group"}}
    return tensors, {"quant_method": "compressed-tensors", "config_groups": {"0": group}}, values


def write_folder(path, tensors, config):
    """Tensors go to two shards in turn, so that the parts of every weight lie apart."""
    folder = Path(path)
    folder.mkdir(exist_ok=True)
    places = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        qtool.save(folder / shard, {n: tensors[n] for n in tensors if places[n] == shard})
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
