"""Checkpoints that other programs quantized, read as weights with their parameters.

A method's module offers `weights(tensors, config)`, which yields a weight for each set of stored
tensors that belong together. A weight has the name and the shape that it has in the plain model.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable
from typing import Any

from qtool.arrays import Entry, Reader
from qtool.errors import about
from qtool.formats import limits
from qtool.formats.base import Input, Vendor
from qtool.formats.folder import FolderInput
from qtool.models.layouts import CONFIG, GPTQ_CONFIG
from qtool.models.vendors import float8
from qtool.models.vendors.parts import StoredWeight, Unread

# The module that reads each `quant_method`.
METHODS = {
    "compressed-tensors": "targets.compressed_tensors.reading",
    "fp8": "vendors.float8",
    "mxfp4": "vendors.mxfp4",
    "gptq": "vendors.gptq",
    "awq": "vendors.awq",
}


def unpack(source: Input) -> None:
    """Replace the stored tensors in `source.entries` by the weights that they make up."""
    config = _quantization_config(source)
    tensors = {name: e.values for name, e in source.entries.items() if not e.parameters}
    if config is None:
        _join(source, None, float8.weights_without_config(tensors))
        return
    method = str(config.get("quant_method", "unstated")).lower()
    try:
        if method not in METHODS:
            raise Unread(f"it reads {', '.join(METHODS)}")
        module = importlib.import_module(f"qtool.models.{METHODS[method]}")
        with about(source.label):
            _join(source, method, module.weights(tensors, config))
    except Unread as reason:
        unread = f"qtool does not read this checkpoint's quant_method {method!r:.60}: {reason}"
        source.vendor = Vendor(method, source.entries, {}, unread)


def _quantization_config(source: Input) -> dict[str, Any] | None:
    """The settings, wherever the checkpoint keeps them, together with its `model_type`."""
    model = _json_file(source, CONFIG)
    for part in (model, model.get("text_config")):
        config = part.get("quantization_config") if isinstance(part, dict) else None
        if isinstance(config, dict) and config:
            return config | {"model_type": model.get("model_type")}
    config = _json_file(source, GPTQ_CONFIG)
    if config and any(name.endswith(".qweight") for name in source.entries):
        return {"quant_method": "gptq", "model_type": model.get("model_type")} | config
    return None


def _json_file(source: Input, name: str) -> dict[str, Any]:
    text = source.read_file(name)
    return {} if text is None else limits.json_object(text, os.path.join(source.label, name))


def _join(source: Input, method: str | None, found: Iterable[StoredWeight]) -> None:
    """Each weight takes the place, and the shard, of the tensor that holds its codes."""
    weights = {weight.parts[0]: weight for weight in found}
    if not (weights or method):
        return
    weight_of = {part: weight.entry.name for weight in weights.values() for part in weight.parts}
    entries: dict[str, Entry[Reader]] = {}
    for name, entry in source.entries.items():
        if name in weights:
            entries[weight_of[name]] = weights[name].entry
            if isinstance(source, FolderInput):
                source.shard_of[weight_of[name]] = source.shard_of[name]
        elif name not in weight_of:
            entries[name] = entry
    source.vendor, source.entries = Vendor(method, source.entries, weight_of), entries
