import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from qtool.types.grid import Granularity


@st.composite
def cases(draw):
    shape = tuple(draw(st.lists(st.integers(1, 7), min_size=2, max_size=4)))
    axis, size = st.integers(-len(shape), len(shape) - 1), st.integers(1, 8)
    grain = draw(
        st.just(Granularity())
        | axis.map(Granularity)
        | st.builds(Granularity, st.none(), size, axis)
        | st.builds(Granularity, st.none(), st.tuples(size, size), st.none())
    )
    return shape, grain.resolve(shape)


def blocks_by_definition(shape, grain):
    index = list(np.indices(shape))
    if isinstance(grain.block_size, tuple):
        index[-2:] = index[-2] // grain.block_size[0], index[-1] // grain.block_size[1]
    elif grain.block_size:
        index[grain.block_axis] //= grain.block_size
    elif grain.axis is not None:
        index = [index[grain.axis]]
    else:
        return np.zeros(math.prod(shape), int)
    return np.ravel_multi_index(index, grain.scale_shape(shape)).reshape(-1)


@settings(max_examples=500)
@given(cases(), st.data())
def test_blocks_windows_and_spans(case, data):
    shape, grain = case
    grid, blocks = grain.grid(shape), blocks_by_definition(shape, grain)
    np.testing.assert_array_equal(grid.block_of(np.arange(blocks.size)), blocks)

    start = data.draw(st.integers(0, blocks.size - 1))
    count = data.draw(st.integers(1, blocks.size - start))
    assert set(blocks[start : start + count]) <= set(grid.window(start, count))

    target = data.draw(st.integers(1, 200))
    group = data.draw(st.sampled_from([1, 2, 4]))
    spans = list(grid.spans(target, group))
    assert max(map(len, spans)) <= target + grid.stride(group)
    assert [i for span in spans for i in span] == list(range(blocks.size))
    windows = [grid.window(span.start, len(span)) for span in spans]
    assert [b for window in windows for b in window] == list(range(blocks.max() + 1))
    assert all(span.start % group == 0 for span in spans)
