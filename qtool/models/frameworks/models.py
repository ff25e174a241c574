"""Loads a checkpoint or a GGUF in transformers, as its user would, but never with its own code."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import torch
import transformers

from qtool.errors import InputError
from qtool.formats import limits
from qtool.models.model import CONFIG

LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


class Loaded(NamedTuple):
    model: Any
    missing: set[str]  # weights that the folder lacks, which transformers has filled with noise
    unused: set[str]  # tensors of the folder for which the model has no place


def load_model(path: str, attention: str | None = "eager", **options: str) -> Loaded:
    """Load a folder or a GGUF on the CPU, in the class and the type that its config states."""
    is_gguf = os.path.isfile(path)
    kind = transformers.AutoModelForCausalLM if is_gguf else _model_class(path)
    torch.manual_seed(0)
    try:
        model, info = kind.from_pretrained(
            attn_implementation=attention,
            output_loading_info=True,
            **{"dtype": "auto", **located(path), **options},
        )
    except Exception as error:
        raise InputError(f"{path} does not load in transformers: {reason(error)}") from error
    return Loaded(model.eval(), set(info["missing_keys"]), set(info["unexpected_keys"]))


def located(path: str) -> dict[str, Any]:
    """Return the arguments with which `from_pretrained` reads a folder or a GGUF file."""
    if not os.path.isfile(path):
        return {"pretrained_model_name_or_path": path, **LOCAL}
    whole = os.path.abspath(path)  # transformers looks for a bare name in the working folder first
    return {"pretrained_model_name_or_path": os.path.dirname(whole), "gguf_file": whole, **LOCAL}


def reason(error: Exception) -> str:
    """Return another library's error, in one line of moderate length."""
    text = " ".join(str(error).split()).removesuffix(".")
    if len(text) > 300:
        text = f"{text:.300}..."
    return f"{type(error).__name__}: {text}"


def _model_class(folder: str) -> Any:
    path = os.path.join(folder, CONFIG)
    if not os.path.isfile(path):
        raise InputError(f"{folder} does not load in transformers: it has no {CONFIG}")
    with open(path, "rb") as file:
        config = limits.json_object(file.read(limits.JSON_BYTES), path)
    model_type = str(config.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        own_code = ", and qtool runs no model's own code" if "auto_map" in config else ""
        raise InputError(
            f"{folder} does not load: transformers {transformers.__version__} has no model_type "
            f"{model_type!r:.60}{own_code}"
        )
    names = config.get("architectures")
    kind = getattr(transformers, str(names[0]), None) if isinstance(names, list) and names else None
    if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
        return kind
    # An older name of the class, or none: take the most specific one of this model type.
    described = transformers.CONFIG_MAPPING[model_type]
    for mapping in (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_MASKED_LM_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    ):
        if names and described in mapping:
            return mapping[described]
    return transformers.AutoModel
