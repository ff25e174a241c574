"""Checkpoints that other programs quantized, read as weights with their parameters.

A method is a function of the stored tensors and the config, which yields a weight for each set of
tensors that belong together. A weight has the name and the shape that it has in the plain model.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from qtool.arrays import Entry, Reader
from qtool.errors import InputError, about
from qtool.formats.base import Input, Vendor, listed
from qtool.models.model import CONFIG, QUANTIZATION_KEYS, json_file
from qtool.models.vendors import awq, compressed_tensors, float8, gptq, mxfp4
from qtool.models.vendors.parts import StoredWeight, Unread
from qtool.models.views import with_entries

# The function that reads each `quant_method`.
METHODS = {
    "compressed-tensors": compressed_tensors.weights,
    "fp8": float8.weights,
    "modelopt": float8.modelopt_weights,
    "mxfp4": mxfp4.weights,
    "gptq": gptq.weights,
    "awq": awq.weights,
}
# Some checkpoints have their settings in a file of their own too, or only there.
SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": "unstated",
}
# These describe activations, so they are out of date once the weights are stored in another way.
ACTIVATIONS = re.compile(
    r".*\.(input|output|q|k|v|kv|prob)_(scale|global_scale|zero_point)|.*[._]activation_scale"
)
# These are never values of their own.
_PART = re.compile(
    r".*\.(qweight|qzeros|weight_packed|weight_scale(_inv|_2)?|weight\.absmax|SCB)"
    r"|.*_proj_(blocks|scales|scale_inv)"
)


def unpacked(source: Input) -> Input:
    """Return a view of the source that has weights in place of the tensors that make them up."""
    config = _quantization_config(source)
    tensors = {name: e.values for name, e in source.entries.items() if not e.parameters}
    if config is None:
        return _joined(source, None, float8.weights_without_config(tensors))
    method = str(config.get("quant_method", "unstated")).lower()
    try:
        if method not in METHODS:
            raise Unread(f"it reads {', '.join(METHODS)}")
        with about(source.label):
            return _joined(source, method, METHODS[method](tensors, config))
    except Unread as reason:
        unread = f"qtool does not read this checkpoint's quant_method {method!r:.60}: {reason}"
        return with_entries(source, source.entries, {}, Vendor(method, source.entries, {}, unread))


def refuse_unjoined(source: Input) -> None:
    """Refuse a source in which an operation would take codes or their scales for values."""
    if source.vendor and source.vendor.unread:
        raise InputError(
            f"{source.label}: {source.vendor.unread}. Start from the original model, or "
            "dequantize this one with the program that made it"
        )
    if source.vendor and source.vendor.method:
        return
    parts = list(filter(_PART.fullmatch, source.entries))
    is_shard = source.suffix == ".safetensors" and _is_in_quantized_folder(source)
    if is_shard:  # the scales of its float8 weights may be in another shard
        parts += [name for name, entry in source.entries.items() if _is_bare_float8(entry)]
    if parts:
        way_out = "take it from a folder that has all its shards and its config.json"
        if is_shard and source.path:
            way_out = f"give the whole folder, {source.path.parent}/"
        raise InputError(
            f"{source.label} has parts of weights that another program quantized "
            f"({listed(parts, 2)}), and does not say how they fit together: {way_out}"
        )


def _is_in_quantized_folder(source: Input) -> bool:
    config = source.path and source.path.with_name(CONFIG)
    if not (config and config.is_file()):
        return False
    text = config.read_bytes()
    return any(key.encode() in text for key in QUANTIZATION_KEYS)


def _is_bare_float8(entry: Entry[Reader]) -> bool:
    return float8.is_float8(entry.values) and not entry.parameters


def _quantization_config(source: Input) -> dict[str, Any] | None:
    """Return the settings, wherever the checkpoint keeps them, together with its `model_type`."""
    model = json_file(source, CONFIG)
    family = {"model_type": model.get("model_type")}
    for part in (model, model.get("text_config")):
        for key in QUANTIZATION_KEYS:
            config = part.get(key) if isinstance(part, dict) else None
            if isinstance(config, dict) and config:
                implied = (
                    {"quant_method": "compressed-tensors"} if "config_groups" in config else {}
                )
                return implied | config | family
    if any(map(_PART.fullmatch, source.entries)):
        for name, method in SETTINGS_FILES.items():
            if config := json_file(source, name):
                return {"quant_method": method} | config | family
    return None


def _joined(source: Input, method: str | None, found: Iterable[StoredWeight]) -> Input:
    """Give each weight the place, and the shard, of the tensor that holds its codes."""
    weights = {weight.parts[0]: weight for weight in found}
    if not (weights or method):
        return source
    weight_of = {part: weight.entry.name for weight in weights.values() for part in weight.parts}
    entries: dict[str, Entry[Reader]] = {}
    for name, entry in source.entries.items():
        if name in weights:
            entries[weight_of[name]] = weights[name].entry
        elif name not in weight_of:
            entries[name] = entry
    origins = {weight_of[name]: name for name in weights}
    return with_entries(source, entries, origins, Vendor(method, source.entries, weight_of))
