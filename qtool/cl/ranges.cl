/* Each block's range. `out` starts as zeros, and gets all lows, then all highs. */

QT_INLINE void hand_over(global uint *out, uint blocks, uint block, uint2 range) {
    if (range.x) atomic_max(out + block, range.x);
    if (range.y) atomic_max(out + blocks + block, range.y);
}

KERNEL ranges(global const uchar *data, uint count, Loading loading, Grid grid, Walk walk,
              uint blocks, global uint *out) {
    uint current = 0;
    uint2 range = 0;
    FOR_WALK(start, walk, count) {
        Vector in = load_vector(data, start, SOURCE.bits);
        uint block = block_of(grid, start);
        if (block != current) {
            hand_over(out, blocks, current, range);
            current = block, range = 0;
        }
        range = widened_range(range, &in, loading, start, count);
    }
    hand_over(out, blocks, current, range);
}
