/* The cost of each [candidate, block]; the second dimension of the launch is the candidate.
 * `out` starts as zeros. If WEIGHTED, value i counts `weights[i % period]` times. */

/* A 64-bit sum from the 32-bit atomics that every device has. */
QT_INLINE void hand_over(global uint *sum, ulong cost) {
    if (!cost) return;
    uint low = cost, high = (cost >> 32) + (atomic_add(sum, low) > ~low);
    if (high) atomic_add(sum + 1, high);
}

KERNEL costs(global const uchar *data, uint count, Loading loading, Grid grid, Walk walk,
             uint blocks, global const float *scales, global const float *offsets,
             global const uint *weights, uint period, global uint *out) {
    size_t row = get_global_id(1) * blocks;
    uint current = 0;
    ulong cost = 0;
    FOR_WALK(start, walk, count) {
        Vector in = load_vector(data, start, SOURCE.bits);
        uint block = block_of(grid, start);
        if (block != current) {
            hand_over(out + 2 * (row + current), cost);
            current = block, cost = 0;
        }
        float scale = scales[row + block], offset = offsets[row + block],
              first_scale = scales[block];
        uint column = WEIGHTED ? start % period : 0;
        UNROLLED(k, WIDTH) {
            uint share = qt_cost(get_input(&in, k, loading), scale, offset, first_scale, row == 0,
                                 CODES, RULE);
            cost += (ulong)(is_live(start, k, count) ? share : 0) *
                    (WEIGHTED ? weights[column + k] : 1);
        }
    }
    hand_over(out + 2 * (row + current), cost);
}
