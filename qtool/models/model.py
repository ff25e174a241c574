"""A model as an object: what its config and its tensors' names say about each tensor."""

from __future__ import annotations

import json
import math
import os
from collections import Counter
from functools import cache, cached_property
from typing import Any, NamedTuple

from qtool.formats import limits
from qtool.formats.base import Input
from qtool.models import names
from qtool.models.families import Family, family_of, renamed, unknown_type
from qtool.models.names import WEIGHT, Role
from qtool.models.targets.llama_cpp.checkpoint_names import gguf_names
from qtool.types.dtype import DType, Shape
from qtool.types.table import FLOAT32, SCALE_TYPES, WIDE_FLOATS

CONFIG = "config.json"
QUANTIZATION = "quantization_config"
QUANTIZATION_KEYS = (QUANTIZATION, "compression_config")  # the second is the older name
DTYPE_KEYS = ("dtype", "torch_dtype")
FLOAT_NAMES = [row.name for row in WIDE_FLOATS]


class TensorInfo(NamedTuple):
    """What one tensor is to its model."""

    name: str
    shape: Shape
    role: Role
    transposed: bool  # whether its matrices are stored as K x N, with the inputs down the columns
    fused: tuple[str, ...]  # the weights that vLLM makes one matrix of, in order, with this one

    @property
    def layer(self) -> int | None:
        return names.place(self.name).layer

    @property
    def expert(self) -> int | None:
        """Its number, if the tensor is a projection of a single expert."""
        expert = names.expert_of(self.name)
        return expert.number if expert else None

    @property
    def gguf_names(self) -> tuple[str, ...]:
        """The tensors of a GGUF that a checkpoint's tensor may become, or be one expert of."""
        return gguf_names(self.name)


class Model:
    """A checkpoint or a GGUF. An input without a config.json has an empty `config`."""

    def __init__(self, source: Input) -> None:
        self.source = source
        self.is_gguf = source.suffix == ".gguf"
        self.config = json_file(source, CONFIG)

    @cached_property
    def family(self) -> Family:
        return family_of(self.config)

    @cached_property
    def dtype(self) -> DType:
        """The type in which transformers loads the model: the config's, or else its weights'."""
        for key in DTYPE_KEYS:
            for row in SCALE_TYPES:
                if self.config.get(key) == row.name:
                    return row
        held = Counter(entry.values.dtype for entry in self.source.entries.values())
        return max(SCALE_TYPES, key=held.__getitem__) if held else FLOAT32

    @property
    def ties_head(self) -> bool:
        return bool(self.config.get("tie_word_embeddings", True))

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        """Each tensor of the source, in its order."""
        entries, found = self.source.entries, {}
        for name, role in self.roles.items():
            transposed = (role is Role.LINEAR and self.family.transposed) or (
                role is Role.EXPERTS and self.family.stacked_experts == "K x N"
            )
            fused = names.fused_set(name, entries)
            found[name] = TensorInfo(name, entries[name].values.shape, role, transposed, fused)
        return found

    @cached_property
    def roles(self) -> dict[str, Role]:
        role_of = cache(names.gguf_role if self.is_gguf else self._role)
        roles = {
            name: role_of(names.first_expert(name), len(entry.values.shape))
            for name, entry in self.source.entries.items()
        }
        roles |= dict.fromkeys(self._convolutions(roles), Role.CONVOLUTION)
        if Role.LINEAR in roles.values():
            return roles
        # A tower without a language model is the model.
        return {name: Role.LINEAR if role is Role.TOWER else role for name, role in roles.items()}

    @cached_property
    def widths(self) -> dict[Role, int]:
        """For each role, the greatest number that divides the inputs of all its matrices."""
        common: dict[Role, int] = {}
        for info in self.tensors.values():
            if len(info.shape) == 2:
                width = info.shape[0 if info.transposed else 1]
                common[info.role] = math.gcd(common.get(info.role, 0), width)
        return common

    @cached_property
    def _doubts_names(self) -> bool:
        """Whether it has layers, and is of a family whose names have not been tried."""
        layers = (names.place(name).layer for name in self.source.entries)
        return bool(unknown_type(self.config)) and any(layer is not None for layer in layers)

    def _convolutions(self, roles: dict[str, Role]) -> list[str]:
        """Return a checkpoint's convolution kernels, if they hold most of its values."""
        values = {name: entry.values for name, entry in self.source.entries.items()}
        others = (name for name, role in roles.items() if role is Role.OTHER)
        kernels = [name for name in others if name.endswith(WEIGHT) and len(values[name].shape) > 2]
        held, total = (sum(values[name].size for name in some) for some in (kernels, values))
        return kernels if 2 * held > total and not self.is_gguf else []

    def _role(self, name: str, rank: int) -> Role:
        """Add what the family knows to what the name says."""
        role, module = names.checkpoint_role(name, rank), name.removesuffix(WEIGHT)
        if role in (Role.OTHER, Role.EXPERTS):
            return role
        if self.ties_head and f".{module}".endswith(tuple(f".{h}" for h in self.family.tied_heads)):
            return Role.HEAD
        # Tables go by many names, so an unknown family's matrices count only within its layers.
        in_doubt = role is Role.LINEAR and self._doubts_names
        if in_doubt and (names.is_table(name) or names.place(module).layer is None):
            return Role.UNKNOWN
        if role is Role.LINEAR and names.in_tower(renamed(module, self.family)):
            return Role.TOWER
        return role

    def config_for(self, dtype: DType | None, keeps_quantization: bool = False) -> dict[str, Any]:
        """Return the config of an output, whose floats may have another type."""
        config = dict(self.config) if keeps_quantization else _unquantized(self.config)
        if dtype:
            keys = [key for key in DTYPE_KEYS if key in config] or DTYPE_KEYS
            config = _retyped(config, dtype) if dtype is not self.dtype else config
            config |= dict.fromkeys(keys, dtype.name)
        return config


def config_file(config: dict[str, Any]) -> dict[str, bytes]:
    return {CONFIG: f"{json.dumps(config, indent=2)}\n".encode()}


def _unquantized(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config without what it, or any of its parts, says of quantization."""
    return {
        key: _unquantized(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in QUANTIZATION_KEYS
    }


def _retyped(config: dict[str, Any], dtype: DType) -> dict[str, Any]:
    """Return the config with this type in each of its parts, that states one."""
    retyped = dict(config)
    for key, value in config.items():
        if isinstance(value, dict):
            retyped[key] = _retyped(value, dtype)
        elif key in DTYPE_KEYS and value in FLOAT_NAMES:
            retyped[key] = dtype.name
    return retyped


def json_file(source: Input, name: str) -> dict[str, Any]:
    """Return the object in a JSON file of a checkpoint folder, or an empty one if there is none."""
    text = source.read_file(name)
    return {} if text is None else limits.json_object(text, os.path.join(source.label, name))
