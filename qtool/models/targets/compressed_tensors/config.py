"""The `quantization_config` of a converted model."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from qtool.models.families import model_types, renamed
from qtool.models.model import Model
from qtool.models.names import WEIGHT, Role, expert_of, first_expert
from qtool.models.targets.compressed_tensors.targets import Patterns

Groups = dict[str, dict[str, Any]]  # for each converted weight, its config group less the targets

# These are never linear layers. Other matrices that look like embeddings may be.
_TABLES = re.compile(r"(.*\.)?(embed_tokens|embed_in|(word|position|token_type)_embeddings|w[tp]e)")


def quantization_config(model: Model, groups: Groups) -> dict[str, Any]:
    """Make the config. Its last group takes the class `Linear`, and so all that no other does."""
    members: dict[str | None, list[str]] = {None: []}  # None has what is not converted
    for module, group in dict(_modules(model, groups)).items():
        members.setdefault(json.dumps(group) if group else None, []).append(module)
    patterns = Patterns(members, model.family)
    left = [module for module in members.pop(None) if not _TABLES.fullmatch(module)]

    # For the experts, transformers takes the first group that has a pattern with that word.
    ranked = sorted(members.items(), key=lambda item: (not _experts(item[1]), len(item[1])))
    config_groups = []
    for key, modules in ranked:
        if key != ranked[-1][0]:
            targets = patterns.of(modules)
        else:  # vLLM's head is no `Linear`
            heads = [module for module in modules if model.roles.get(module + WEIGHT) is Role.HEAD]
            targets = [*patterns.of(heads), "Linear"]
        config_groups.append({"targets": targets, **json.loads(str(key))})

    # vLLM translates plain names into its own. A name of one word, in a model of one part, stays.
    names = [module for module in left if not _experts([module])]
    has_parts = len(set(model_types(model.config))) > 1
    moving = [m for m in left if has_parts or "." in m or renamed(m, model.family) != m]
    formats = {group["format"] for group in config_groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": group for i, group in enumerate(config_groups)},
        "ignore": names + patterns.of(moving),
    }


def _modules(model: Model, groups: Groups) -> Iterator[tuple[str, dict[str, Any] | None]]:
    """List the modules that a consumer may take for linear layers, each with its group if any.

    Expert 0 stands for all those of its layer, as it does for vLLM.
    """
    for name, role in model.roles.items():
        if role is Role.EXPERTS:
            parent = re.split(r"\.?\b(?:experts|input_linear|output_linear)\.", name)[0]
            if parent != name:
                yield f"{parent}.experts.0.down_proj", None
        elif role not in (Role.OTHER, Role.CONVOLUTION):
            yield first_expert(name.removesuffix(WEIGHT)), groups.get(name)
    # A tied head is a linear layer of the model, though the checkpoint has no tensor for it.
    converted = [f".{renamed(name, model.family)}" for name in groups if not expert_of(name)]
    for head in ("lm_head", *model.family.tied_heads):
        if not any(name.endswith(f".{head}{WEIGHT}") for name in converted):
            yield head, None


def _experts(modules: list[str]) -> bool:
    return any(expert_of(module + WEIGHT) for module in modules)
