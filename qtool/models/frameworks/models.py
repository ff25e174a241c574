"""Loads a checkpoint folder in transformers, as its user would, but never with its own code."""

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


def load_model(folder: str, attention: str | None = "eager", **options: str) -> Loaded:
    """The model on the CPU, in the class and the type that its config states."""
    kind = _model_class(folder)
    torch.manual_seed(0)
    try:
        model, info = kind.from_pretrained(
            folder,
            dtype="auto",
            attn_implementation=attention,
            output_loading_info=True,
            **options,
            **LOCAL,
        )
    except Exception as error:
        raise InputError(f"{folder} does not load in transformers: {reason(error)}") from error
    return Loaded(model.eval(), set(info["missing_keys"]), set(info["unexpected_keys"]))


def reason(error: Exception) -> str:
    """Another library's error, in one line of moderate length."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text:.300}{'...' * (len(text) > 300)}"


def _model_class(folder: str) -> Any:
    path = os.path.join(folder, CONFIG)
    if not os.path.isfile(path):
        raise InputError(f"{folder} does not load in transformers: it has no {CONFIG}")
    with open(path, "rb") as file:
        config = limits.json_object(file.read(limits.JSON_BYTES), path)
    model_type = str(config.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        own_code = ", and qtool runs no model's own code" * ("auto_map" in config)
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
