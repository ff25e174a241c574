"""Inputs for any kind of model: the text, and made-up pictures and sound."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from qtool.models.frameworks.models import LOCAL

# Tokens in one sample. A classifier gives one answer a sample, so it gets many short ones.
LENGTHS = {"causal": 512, "masked": 128, "sequence-to-sequence": 128, "text": 32}
MASK_EVERY = 5
PICTURES = 4
SECONDS, SAMPLING_RATE = 3, 16_000


class Sample(NamedTuple):
    inputs: dict[str, Any]
    method: str = "__call__"  # of the model, or the dotted name of a part of it
    positions: Any = slice(None)  # those of the logits that count
    targets: Any = None  # the right token at each of them, where that is known


def kind_of(model: Any) -> str:
    """Return causal, masked, sequence-to-sequence, text, speech, vision or image-text."""
    takes = inspect.signature(model.forward).parameters
    main, writes = model.main_input_name, model.can_generate()
    if main in ("input_features", "input_values") and (
        model.config.is_encoder_decoder or not writes
    ):
        return "speech"
    if "pixel_values" in takes and not writes:
        return "image-text" if "input_ids" in takes else "vision"
    if main == "pixel_values":
        return "vision" if "input_ids" not in takes else "image-text"
    if model.config.is_encoder_decoder:
        return "sequence-to-sequence"
    if type(model).__name__ in MODEL_FOR_MASKED_LM_MAPPING_NAMES.values():
        return "masked"
    return "causal" if writes else "text"


def samples(model: Any, folder: str, windows: list[Any], tokenizer: Any) -> Iterator[Sample]:
    """Yield the inputs for a model. One that does not read text alone gets the first window."""
    kind, config = kind_of(model), model.config
    if kind in LENGTHS:
        for tokens in windows:
            yield text_sample(kind, tokens, config, tokenizer)
        return
    if kind == "speech":
        made = [_sound(model, folder)]
    else:
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        made = [{"pixel_values": _picture(vision, seed)} for seed in range(PICTURES)]
    for inputs in made:
        if kind == "image-text":
            inputs["input_ids"] = windows[0]
        if config.is_encoder_decoder and hasattr(config.get_text_config(), "vocab_size"):
            inputs["decoder_input_ids"] = _shifted(windows[0], config)
        yield Sample(inputs)


def tower_samples(model: Any) -> dict[str, list[Sample]]:
    """Text runs no tower of a language model. For each, these are the calls that might run it."""
    towers: dict[str, list[Sample]] = {}
    for tower, method, forms in (
        ("vision", "get_image_features", _picture_forms),
        ("audio", "get_audio_features", _sound_forms),
    ):
        config = getattr(model.config, f"{tower}_config", None)
        if config is None or kind_of(model) not in LENGTHS:
            continue
        # The model's own method includes the projector. Failing that, the tower runs alone.
        alone = [n for n, part in model.named_modules() if getattr(part, "config", None) is config]
        towers[tower] = [Sample(form, to) for to in (method, *alone[:1]) for form in forms(config)]
    return towers


def text_sample(kind: str, tokens: Any, config: Any, tokenizer: Any) -> Sample:
    known = tokenizer is not None  # bytes are no language to the model, and have no perplexity
    if kind == "causal":
        return Sample(
            {"input_ids": tokens}, "__call__", slice(-1), tokens[0, 1:] if known else None
        )
    if kind == "sequence-to-sequence":  # it is asked to repeat its input
        inputs = {"input_ids": tokens, "decoder_input_ids": _shifted(tokens, config)}
        return Sample(inputs, targets=tokens[0] if known else None)
    if kind == "masked" and known and tokenizer.mask_token_id is not None:
        hidden, masked = slice(1, -1, MASK_EVERY), tokens.clone()
        masked[0, hidden] = tokenizer.mask_token_id
        return Sample({"input_ids": masked}, positions=hidden, targets=tokens[0, hidden])
    return Sample({"input_ids": tokens})


def _shifted(tokens: Any, config: Any) -> Any:
    start = getattr(config, "decoder_start_token_id", None) or 0
    return torch.cat([torch.tensor([[start]]), tokens[:, :-1]], dim=1)


def _noise(seed: int, *shape: int) -> Any:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _picture(config: Any, seed: int = 0) -> Any:
    """Make patches of colour of several sizes, in about the range of a photograph's values."""
    size = getattr(config, "image_size", None) or 224
    size = [size, size] if isinstance(size, int) else list(size)
    channels = getattr(config, "num_channels", 3)
    layers = (_noise(seed, 1, channels, across, across) for across in (3, 9, 27))
    return sum(torch.nn.functional.interpolate(layer, size) for layer in layers) / 3


def _picture_forms(config: Any) -> Iterator[dict[str, Any]]:
    picture = _picture(config)
    sizes = torch.tensor([picture.shape[2:]])
    if merge := getattr(config, "spatial_merge_size", None):  # flat patches, as Qwen's towers take
        with suppress(AttributeError, TypeError):
            values = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
            grid = torch.tensor([[1, 4 * merge, 4 * merge]])
            yield {"pixel_values": _noise(0, int(grid.prod()), values), "image_grid_thw": grid}
    yield {"pixel_values": picture}
    yield {"pixel_values": picture, "image_sizes": sizes}
    yield {"pixel_values": picture[None]}
    yield {"pixel_values": picture.expand(1, 3, -1, -1, -1), "image_sizes": sizes}


def _sound_forms(config: Any) -> Iterator[dict[str, Any]]:
    with suppress(AttributeError):
        yield {"input_features": _mel(config)}


def _mel(config: Any) -> Any:
    return _noise(0, 1, config.num_mel_bins, 2 * config.max_source_positions) / 2


def _sound(model: Any, folder: str) -> dict[str, Any]:
    """Make a rising hum in syllables, and pass it through the model's feature extractor."""
    time = torch.arange(SECONDS * SAMPLING_RATE) / SAMPLING_RATE
    turns = 2 * torch.pi * (110 * time + 15 * time**2)
    hum = sum(torch.sin(overtone * turns) / overtone for overtone in range(1, 20))
    wave = hum * torch.sin(4 * torch.pi * time) ** 2 / 5 + _noise(0, len(time)) / 100
    if os.path.isfile(os.path.join(folder, "preprocessor_config.json")):
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, **LOCAL)
        rate = extractor.sampling_rate
        return dict(extractor(wave.numpy(), sampling_rate=rate, return_tensors="pt"))
    if model.main_input_name == "input_values":
        return {"input_values": wave[None]}
    return {"input_features": _mel(model.config)}
