"""Has a model write its own calibration text, which serves more uses than any one corpus does.

It samples at temperature 1 with no cut-off, and goes on past the end of a text. Half of the windows
begin as a new text does, and half at a random token.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from qtool.models.frameworks.placement import Placement
from qtool.models.frameworks.ranks import Ranks
from qtool.models.frameworks.text import special_tokens

SEED = 20_250_101
CPU_WINDOWS, GPU_WINDOWS = 64, 1024  # at most so many are written side by side
STATES = ("cache", "past_key_values", "cache_params", "state")  # what families call their cache


def write_windows(
    model: Any,
    tokenizer: Any,
    placement: Placement,
    ranks: Ranks,
    shape: tuple[int, int],
    advance: Callable[[int], None],
) -> Any:
    """Return tokens of the shape [windows, length]. Each rank writes its share of them."""
    count, length = shape
    fitting = cache_bytes(model, placement, count * length) // cache_bytes(model, placement, length)
    most = max(1, min(fitting, CPU_WINDOWS if placement.on_cpu else GPU_WINDOWS))
    pieces = -(-count // (most * ranks.count)) * ranks.count
    written = {}
    for number, windows in ranks.share(list(enumerate(torch.arange(count).tensor_split(pieces)))):
        generator = torch.Generator(placement.device).manual_seed(SEED + number)
        tokens = _random_tokens(tokenizer, windows.to(placement.device), length, generator)
        if len(windows):
            with _SharedHeads() if placement.on_cpu else nullcontext():
                _continue(model, tokens, generator, lambda done: advance(done * ranks.count))
        written[number] = tokens.cpu()
    written = {n: tokens for share in ranks.collect(written) for n, tokens in share.items()}
    return torch.cat([written[number] for number in range(pieces)])


def draw(logits: Any, generator: Any) -> tuple[Any, Any]:
    """Return the probabilities for `logits` [positions, tokens], and a token drawn from each."""
    probabilities = logits.softmax(-1, dtype=torch.float32)
    sums = probabilities.cumsum(-1)
    shares = torch.rand(len(sums), 1, generator=generator, device=sums.device)
    drawn = torch.searchsorted(sums, shares * sums[:, -1:], right=True)
    return probabilities, drawn.clamp(max=sums.shape[1] - 1)


def cache_bytes(model: Any, placement: Placement, tokens: int) -> int:
    """Return the size of a KV cache for so many tokens, up to a quarter of the device's memory."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    shared = (getattr(config, "num_key_value_heads", None) or heads) / heads
    each = 2 * max(1, len(placement.blocks)) * config.hidden_size * shared
    return int(min(each * tokens * placement.dtype.itemsize, placement.memory / 4))


class _SharedHeads(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Presents the heads that share their keys as positions of one head, for one new token.

    A CPU then reads the KV cache once for all of them, which makes attention five times as fast.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention and kwargs.get("enable_gqa"):
            query, keys, values = args[:3]
            is_masked = kwargs.get("is_causal") or kwargs.get("attn_mask") is not None or args[3:]
            if query.shape[2] == 1 and not is_masked:
                folded = query.reshape(*keys.shape[:2], -1, query.shape[3])
                return func(folded, keys, values, **kwargs).reshape(*query.shape[:3], -1)
        return func(*args, **kwargs)


def _random_tokens(tokenizer: Any, windows: Any, length: int, generator: Any) -> Any:
    """Return the windows' first tokens, and -1 for those that the model is to write."""
    before, _ = special_tokens(tokenizer)
    tokens = windows.new_full((len(windows), length), -1)
    tokens[:, : len(before)] = windows.new_tensor(before[:length])
    if len(before) < length:
        ordinary = tokenizer.vocab_size
        first = torch.randint(ordinary, windows.shape, generator=generator, device=windows.device)
        if before or tokenizer.eos_token_id is not None:
            first[windows % 2 == 0] = -1 if before else tokenizer.eos_token_id
        tokens[:, len(before)] = first
    return tokens


def _continue(model: Any, tokens: Any, generator: Any, advance: Callable[[int], None]) -> None:
    """Replace each -1 with a token that the model draws."""
    state: dict[str, Any] = {}
    for position in range(1, tokens.shape[1]):
        new = tokens[:, position - 1 if state else 0 : position]
        output = model(input_ids=new, use_cache=True, **state)
        names = [name for name in STATES if output.get(name) is not None]
        state = {name: output[name] for name in names[:1]}
        drawn, given = draw(output.logits[:, -1], generator)[1][:, 0], tokens[:, position]
        tokens[:, position] = given.where(given >= 0, drawn)
        advance(len(tokens))
