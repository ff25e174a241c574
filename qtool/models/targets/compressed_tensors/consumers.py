"""What transformers and vLLM cannot load. test_families.py and test_vllm.py run their own code."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

from qtool.errors import InputError
from qtool.formats.base import listed
from qtool.models.families import unknown_type
from qtool.models.model import Model
from qtool.models.names import Role, expert_of
from qtool.models.targets.compressed_tensors.config import Groups

# Nearly every model that vLLM serves has these fused, so a difference between them is refused.
_ALWAYS_FUSED = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
KERNEL_BLOCKS = (32, 64, 128)  # of integers, in vLLM's Marlin kernels
NEGATIVE_SCALES = (
    "with quantized activations, vLLM uses kernels and libraries that are not known to take "
    "negative scales: leave out --signed-scales"
)


class _Fault(str):
    """A warning which says that a consumer will not load the model at all."""


def refuse_unloadable(model: Model, groups: Groups) -> None:
    for name, others in _uneven_sets(model, groups):
        if all(member.split(".")[-2] in _ALWAYS_FUSED for member in (name, *others)):
            raise InputError(_uneven(name, others))
    first: dict[str, str] = {}
    for name in model.roles:
        if expert := expert_of(name):
            other = first.setdefault(expert.parent, name)
            if groups.get(name) != groups.get(other):
                raise InputError(
                    f"{name!r} would be stored unlike {other!r}, and consumers keep "
                    "a layer's experts as one: give them all the same options, or skip them all"
                )


def doubts_about_selection(model: Model, unconverted: Container[str]) -> Iterator[str]:
    """Warn where the choice of tensors, which goes by their names, may not be the one wanted."""
    if name := unknown_type(model.config):
        yield (
            f"qtool does not know the model family {name!r}, and took its linear layers by their "
            "names: check the result with qtool verify"
        )
    stacks = [name for name, role in model.roles.items() if role is Role.EXPERTS]
    if left := [name for name in stacks if name in unconverted]:
        sizes = {name: entry.nbytes for name, entry in model.source.entries.items()}
        share = sum(sizes[name] for name in left) / sum(sizes.values())
        yield (
            f"left alone: {listed(left, 2)}, {share:.0%} of the bytes: each holds all of a "
            "layer's experts, which compressed-tensors stores only one by one"
        )


def consumers_warnings(model: Model, groups: Groups, kv_cache: bool) -> list[str]:
    """Return what one of the consumers makes of the model, or refuse one that neither loads."""
    found = [list(_in_transformers(model, groups)), list(_in_vllm(model, groups))]
    if kv_cache and model.family.uneven_heads:
        found[0].append(_Fault("transformers cannot load this family with --kv-cache"))
    faults = [[text for text in texts if isinstance(text, _Fault)] for texts in found]
    if all(faults):
        raise InputError(f"the output would load nowhere. {faults[0][0]}. {faults[1][0]}")
    warnings = [str(text) for texts in found for text in texts]
    if routers := [name for name in groups if model.roles[name] is Role.ROUTER]:
        warnings.append(
            f"transformers and vLLM load few routers quantized: --skip {listed(routers, 2)}, or "
            "check the result with qtool verify"
        )
    return warnings


def _in_transformers(model: Model, groups: Groups) -> Iterator[str]:
    family = model.family
    packed = {model.roles[name] for name, group in groups.items() if _is_packed(group)}
    if family.fault:
        yield _Fault(f"transformers cannot load this family in the usual schemes: {family.fault}")
        return
    layers = _distinct(groups.get(n) for n, role in model.roles.items() if role is Role.LINEAR)
    if packed and (family.reads_weights or family.rearranged):
        why = "splits or joins them" if family.rearranged else "reads them as floats"
        yield _Fault(
            f"transformers cannot load this family with packed weights, since it {why} on the "
            "way: --scheme FP8_DYNAMIC loads"
        )
    elif family.rearranged and len(layers) > 1:
        yield (
            "transformers splits and renames this family's weights, and may not tell which are "
            "stored in which way: check the result with qtool verify"
        )
    elif Role.TOWER in packed and family.fragile_tower:
        yield _Fault(
            "transformers cannot load this vision or audio tower with packed weights: --skip it"
        )
    if not family.separate_experts:
        yield from _merged_experts(model, groups)
    if model.config.get("is_encoder_decoder"):
        yield (
            "in transformers, an encoder-decoder's `generate` fails on compressed weights: load it "
            "with CompressedTensorsConfig(dequantize=True), which takes one scheme for all layers"
        )


def _merged_experts(model: Model, groups: Groups) -> Iterator[str]:
    """transformers merges a layer's experts, and decodes them on the way by code of its own."""
    experts = _distinct(groups.get(name) for name in model.roles if expert_of(name))
    converted = [group for group in experts if group]
    if None in experts and not all(map(_is_float8, converted or groups.values())):
        yield _Fault(
            "transformers cannot load unconverted experts, except beside float8: convert the "
            "experts too, or use --scheme FP8_DYNAMIC"
        )
    elif len(converted) > 1:
        yield _Fault(
            "transformers cannot load experts that differ by layer: give them the same options"
        )
    elif converted and (what := _unread_in_experts(converted[0])):
        yield _Fault(
            f"transformers cannot load experts with {what}: --scheme W4A16 and --scheme "
            "FP8_DYNAMIC load"
        )


def _unread_in_experts(group: dict[str, Any]) -> str | None:
    weights = group["weights"]
    if not weights["symmetric"]:
        return "zero points"
    if weights["strategy"] == "tensor_group":
        return "nvfp4's global scales"
    if _is_float8(group):
        return "float8 in blocks or tiles" if weights["strategy"] in ("group", "block") else None
    return None if _is_packed(group) else "W8A8's unpacked integers"


def _in_vllm(model: Model, groups: Groups) -> Iterator[str]:
    for name, others in _uneven_sets(model, groups):
        yield _Fault(_uneven(name, others))
        break
    for group in _distinct(iter(groups.values())):
        assert group
        weights, activations = group["weights"], "input_activations" in group
        if weights["type"] == "int" and weights.get("group_size") not in (None, *KERNEL_BLOCKS):
            yield (
                f"vLLM's usual kernels take no blocks of {weights['group_size']} integers: use "
                "--block-size 32, 64 or 128 where it fits, or --axis 0"
            )
        is_w4afp8 = activations and group["format"] == "pack-quantized"
        if is_w4afp8 and weights.get("group_size") != 128:
            yield _Fault("vLLM takes W4AFP8 only in blocks of 128: --scheme W4A16 takes others")
        experts = (name for name, own in groups.items() if own == group and expert_of(name))
        if is_w4afp8 and any(model.tensors[name].shape[1] % 256 for name in experts):
            yield _Fault("vLLM takes W4AFP8 experts only if 256 divides their widths: use W4A16")
        if weights["num_bits"] == 8 and not weights["symmetric"]:
            yield "vLLM has a kernel for asymmetric int8 only on Hopper, and none for such experts"
        if group["format"] != "float-quantized":
            continue
        if weights["strategy"] == "group":
            yield _Fault(
                "vLLM cannot load float8 in blocks: use --dtype mxfp8, or --scheme FP8_DYNAMIC"
            )
        elif weights["strategy"] == "block":
            if not activations:
                yield _Fault(
                    "vLLM loads float8 tiles only with float8 activations: use --scheme FP8_BLOCK"
                )
            elif weights["block_structure"] != [128, 128]:
                yield "vLLM's kernels for float8 tiles are made for 128x128: leave out --block-size"
        elif not activations and any(experts):
            yield _Fault(
                "vLLM loads float8 experts only with float8 activations: use --scheme FP8_DYNAMIC"
            )
    if towers := [name for name in groups if model.roles[name] is Role.TOWER]:
        yield (
            f"{listed(towers, 1)} belong to a vision or audio tower, which vLLM loads quantized "
            "only in some families: a --scheme leaves towers alone"
        )


def _uneven_sets(model: Model, groups: Groups) -> Iterator[tuple[str, list[str]]]:
    """Find the converted weights that are fused with others which are stored in another way."""
    for name, own in groups.items():
        if others := [member for member in model.tensors[name].fused if groups.get(member) != own]:
            yield name, others


def _uneven(name: str, others: list[str]) -> str:
    return (
        f"{name!r} would be stored unlike {listed(others)}, and vLLM fuses them into one matrix: "
        "give them all the same options, or skip them all"
    )


def _is_float8(group: dict[str, Any]) -> bool:
    return group["format"] in ("float-quantized", "mxfp8-quantized")


def _is_packed(group: dict[str, Any]) -> bool:
    return "pack" in group["format"]


def _distinct(groups: Iterator[dict[str, Any] | None]) -> list[dict[str, Any] | None]:
    shared = {id(group): group for group in groups}  # weights of one shape share a group
    return list({repr(group): group for group in shared.values()}.values())
