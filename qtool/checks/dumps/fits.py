"""Faults of a layer's kernel that are fitted to a dump: input channels left out, and seams."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from qtool.checks.mistakes import Mistake
from qtool.checks.subject import staged
from qtool.ops.convolution import Axis, Convolution, padded
from qtool.types.dtype import NDArray

PIXELS = 4  # on which each stretch of channels is tried
BLOCKS = (1, 4, 8, 16, 32, 64)  # channels that a kernel may take at once
MOST_TRIED = 4  # of the candidates that fit so far
# The tiles before and after its own that an output can still see.
NEIGHBOURS = {"around": (0,), "before": (0, 1), "after": (-1, 0)}


def without_channels(x: NDArray, channels: range, depth: int, fill: int) -> NDArray:
    """Return the input, whose rows are `depth` long, with `fill` in these channels."""
    changed = x.reshape(-1, depth).copy()
    changed[:, channels.start : channels.stop] = fill
    return changed.reshape(x.shape)


def left_out_channels(
    op: Convolution, x: NDArray, sums: NDArray, found: NDArray, differs: NDArray
) -> Iterator[Mistake]:
    """Yield the stretches of input channels without which a few pixels are as the dump has them.

    A channel may add nothing, or be read as the code 0.
    """
    differs, depth = differs.reshape(-1, op.filters), op.channels
    for fill in dict.fromkeys([op.offset, 0]):
        if op.groups > 1:  # the filters that differ show the channels
            groups = np.flatnonzero(differs.any(axis=0)) // (op.filters // op.groups)
            size = depth // op.groups
            stretches = [range(groups[0] * size, (groups[-1] + 1) * size)]
        else:
            pixels = np.argsort(-differs.sum(axis=1), kind="stable")[:PIXELS]
            stretches = _fitting_stretches(op, x, fill, pixels, sums, found, differs)
        for channels in stretches[:MOST_TRIED]:
            which = f"channels {channels[0]} to {channels[-1]} (of {depth}) are"
            if len(channels) == 1:
                which = f"channel {channels[0]} (of {depth}) is"
            text = f"the input's {which} {'left out' if fill == op.offset else 'read as 0'}"
            changed = partial(without_channels, channels=channels, depth=depth, fill=fill)
            if len(channels) < depth:
                yield Mistake("input-channels", text, {"input": changed})


def _fitting_stretches(
    op: Convolution,
    x: NDArray,
    fill: int,
    pixels: NDArray,
    sums: NDArray,
    found: NDArray,
    differs: NDArray,
) -> list[range]:
    """Each channel's share of a sum is known, so no stretch needs a run of the layer."""
    down, across, depth = op.down, op.across, op.channels
    images = padded(
        x.reshape(-1, down.inputs, across.inputs, depth).astype(int) - fill, down, across, 0
    )
    stretches = [range(start, depth) for start in range(depth - 1, 0, -1)]
    stretches += [range(stop) for stop in range(1, depth)]
    stretches += [range(a, a + size) for size in BLOCKS for a in range(size, depth - size, size)]
    for pixel in pixels.tolist():
        if not stretches:
            break
        image, row, column = np.unravel_index(pixel, (len(images), down.outputs, across.outputs))
        rows, columns = _places(down)[row], _places(across)[column]
        shares = np.einsum("hwc,fhwc->cf", images[image][np.ix_(rows, columns)], op.weights)
        up_to = np.pad(shares.cumsum(axis=0), [(1, 0), (0, 0)])
        lost = up_to[[s.stop for s in stretches]] - up_to[[s.start for s in stretches]]
        left = sums.reshape(-1, op.filters)[pixel] - lost
        codes = staged(op.stage, left.reshape(-1), range(left.size), {})
        assert codes is not None
        wrong = codes.reshape(left.shape) != found.reshape(-1, op.filters)[pixel]
        # Values that were not dumped count as right, so only those that differ can rule one out.
        fits = ~wrong[:, differs[pixel]].any(axis=1)
        stretches = [stretch for stretch, fit in zip(stretches, fits, strict=True) if fit]
    return stretches


class Tiles(NamedTuple):
    """How one axis of an image is cut: the tile of each output, and of each input."""

    cuts: tuple[int, ...]  # the outputs at which a new tile starts
    of_outputs: NDArray
    of_inputs: NDArray
    seams: NDArray  # whether an output's window reaches into a tile that it cannot see
    reach: int  # how many tiles far a window reaches

    def turns(self, sees: tuple[int, ...]) -> Iterator[tuple[NDArray, NDArray]]:
        """Yield the outputs of tiles too far apart to meet, and the inputs that they see."""
        period = 2 * self.reach + 1
        for turn in range(min(period, len(self.cuts) + 1)):
            distance = (self.of_inputs - turn + self.reach) % period - self.reach
            yield self.of_outputs % period == turn, np.isin(distance, sees)


class Tiling(NamedTuple):
    """A layer that runs tile by tile, and reads `fill` in place of its neighbours' edges."""

    down: Tiles
    across: Tiles
    sees: tuple[int, ...]
    fill: int

    def computed(self, run: Callable[[NDArray], NDArray], x: NDArray) -> NDArray:
        """Run the layer so. Tiles that cannot meet run together."""
        down, across = self.down, self.across
        images = x.reshape(-1, down.of_inputs.size, across.of_inputs.size, x.shape[-1])
        shape = len(images), down.of_outputs.size, across.of_outputs.size, -1
        result = np.zeros(1, np.int64)
        for own_rows, rows in down.turns(self.sees):
            for own_columns, columns in across.turns(self.sees):
                seen = np.where(np.outer(rows, columns)[..., None], images, x.dtype.type(self.fill))
                own = np.outer(own_rows, own_columns)[..., None]
                result = np.where(own, run(seen.reshape(x.shape)).reshape(shape), result)
        return result.reshape(-1)


def seams(window: tuple[Axis, Axis], fills: list[int], differs: NDArray) -> Iterator[Mistake]:
    """Yield the tilings with the fewest pixels on their seams, among which all differences lie."""
    down, across = window
    pixels = differs.reshape(-1, down.outputs, across.outputs, differs.shape[-1]).any(axis=(0, 3))
    ranked = []
    # A tile's inputs start where its first output lies, or at any tap of that output's window.
    shifts = [(down.before, across.before), *((tap, tap) for tap in range(down.taps))]
    for shift, sees in product(dict.fromkeys(shifts), NEIGHBOURS.values()):
        choices = [list(_tilings(axis, own, sees)) for axis, own in zip(window, shift, strict=True)]
        rows, columns = (~np.array([tiles.seams for tiles in found]) for found in choices)
        missed = rows.astype(np.float32) @ pixels @ columns.T
        spared = np.outer(rows.sum(axis=1), columns.sum(axis=1)) * (missed == 0)
        for best in np.argsort(-spared, axis=None, kind="stable")[:2]:
            i, j = np.unravel_index(best, spared.shape)
            if not missed[i, j]:
                ranked.append((-spared[i, j], len(sees), choices[0][i], choices[1][j], sees))
    ranked.sort(key=lambda found: found[:2])
    for (*_, rows_cut, columns_cut, sees), fill in product(ranked[: 2 * MOST_TRIED], fills):
        places = _cuts_text(rows_cut.cuts, "row"), _cuts_text(columns_cut.cuts, "column")
        where = " and at ".join(filter(None, places))
        text = f"tiles meet at {where}, and read {fill} in place of their neighbour's edge"
        tiling = Tiling(rows_cut, columns_cut, sees, fill)
        yield Mistake("seam", text, {"tiling": tiling})


def _tilings(axis: Axis, shift: int, sees: tuple[int, ...]) -> Iterator[Tiles]:
    """Yield the axis uncut, in equal tiles, and in two. A tile's inputs start `shift` taps in."""
    length, inputs = axis.outputs, _places(axis) - axis.before
    options = [(), *(tuple(range(size, length, size)) for size in range(2, length))]
    options += [(cut,) for cut in range(1, length)]
    for cuts in dict.fromkeys(options if shift < axis.taps > 1 and axis.spacing == 1 else [()]):
        starts = np.array(cuts, int)
        of_outputs = starts.searchsorted(np.arange(length), "right")
        of_inputs = inputs[starts, shift % axis.taps].searchsorted(np.arange(axis.inputs), "right")
        distance = of_inputs.take(inputs, mode="clip") - of_outputs[:, None]
        on_seam = ((distance < sees[0]) | (distance > sees[-1])).any(axis=1)
        yield Tiles(cuts, of_outputs, of_inputs, on_seam, int(np.abs(distance).max()))


def _places(axis: Axis) -> NDArray:
    """Return the place that each tap of each output reads, as [output, tap]."""
    return np.add.outer(np.arange(axis.outputs) * axis.stride, np.arange(axis.taps) * axis.dilation)


def _cuts_text(cuts: tuple[int, ...], word: str) -> str:
    if len(cuts) > 1:
        return f"every {word} that is a multiple of {cuts[0]}"
    return f"{word} {cuts[0]}" if cuts else ""
