"""Says, before a model is run, about how much memory that takes, and refuses what cannot fit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from qtool.errors import InputError
from qtool.models.frameworks.gradients import band_heights
from qtool.models.frameworks.layers import Layer
from qtool.models.frameworks.runner import Runner

# How long each pass over the tokens takes, beside the others.
WRITING, GRADIENTS, OBSERVING, STREAMS = 2, 3, 1, 5
FRAMEWORK_BYTES = 1 << 30  # on the host, where a GPU's libraries take as much again
HIDDEN_COPIES = 4  # of each token's hidden state, which a paused run holds


def gradient_bytes(runner: Runner, layers: Sequence[Layer]) -> int:
    """Return the size of G's bands and of the tokens' weights."""
    heights = band_heights(layers if runner.predicts else [])
    bands = sum(layer.shape[0] * layer.shape[1] * height for layer, height in heights.items())
    return 4 * (bands + runner.tokens * len(heights) // runner.ranks.count)


def forecast(
    runner: Runner, wanted: Sequence[Layer], two_streams: bool, products: bool
) -> dict[str, Any]:
    """Return the facts of a run. Its `device_bytes` and `host_bytes` are estimates of the peaks."""
    placement, layers = runner.placement, list(runner.layers.values())
    widths = Counter(layer.shape[2] for layer in layers)
    hidden, widest, size = widths.most_common(1)[0][0], max(widths), placement.dtype.itemsize
    if two_streams:
        per_token, sums = 2 * size * (HIDDEN_COPIES * hidden + widest), 12 * widest**2
    else:
        by_block = Counter[Any]()
        for layer in layers:
            by_block[layer.block] += 3 * layer.shape[0] * layer.shape[2] ** 2
        per_token, sums = size * HIDDEN_COPIES * hidden, max(by_block.values()) if products else 0
    per_token = -(-per_token // runner.ranks.count)
    fixed = placement.outside_bytes + 3 * max(placement.block_bytes, default=0) + sums
    on_device = fixed + per_token * runner.tokens
    if on_device > placement.memory:
        fitting = max(0, int(0.9 * placement.memory) - fixed) // per_token
        way_out = f"give --max-tokens {fitting}" if fitting >= 512 else "it needs a larger machine"
        raise InputError(
            f"{runner.label}: a run on {runner.tokens:,} tokens takes about "
            f"{on_device / 2**30:.0f} GiB, and {placement.device} has "
            f"{placement.memory / 2**30:.0f}: {way_out}"
        )

    weights = placement.outside_bytes + sum(placement.block_bytes)
    gradients = gradient_bytes(runner, wanted) if products else 0
    if not placement.on_cpu:
        resident = weights + gradients if placement.whole_model_fits else fixed
        logits = 3 * size * max(layer.shape[1] for layer in layers) * runner.batch_tokens
        on_device = max(on_device, resident + logits, resident + runner.cache_bytes)
    largest = max(layer.shape[1] * layer.shape[2] for layer in wanted)
    libraries = FRAMEWORK_BYTES if placement.on_cpu else 2 * FRAMEWORK_BYTES
    on_host = libraries + weights + gradients + 8 * widest**2 + 28 * largest
    return {
        "model": runner.label,
        "device": placement.device.type,
        "ranks": runner.ranks.count,
        "tokens": runner.tokens,
        "windows": runner.window_count,
        "device_bytes": 0 if placement.on_cpu else on_device,
        "host_bytes": on_host + on_device if placement.on_cpu else on_host,
    }
