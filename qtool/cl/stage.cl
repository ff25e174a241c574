/* requantize-gemm on accumulators: SOURCE to TARGET. */

KERNEL stage(global const uchar *data, uint count, Grid grid, global const uchar *bias,
             global const uchar *multiplier, global const uchar *shift, Limits limits,
             global uchar *out, global uint *totals) {
    local uint sums[COUNTERS];
    uint counts[COUNTERS] = {0};
    Vector in[VECTORS];
    UNROLLED(v, VECTORS) in[v] = load_vector(data, load_start(v, count), SOURCE.bits);
    UNROLLED(v, VECTORS) {
        uint start = vector_start(v);
        if (!is_live(start, 0, count)) continue;
        Columns columns = load_columns(bias, multiplier, shift, grid, start, count);
        Vector codes;
        UNROLLED(k, WIDTH) {
            int saturated;
            put(&codes, k, stage_code(get(in + v, k, SOURCE), &columns, k, limits, &saturated),
                TARGET.bits);
            counts[SATURATED] += saturated & is_live(start, k, count);
        }
        store_vector(out, start, &codes, TARGET.bits);
    }
    add_counts(totals, sums, counts);
}
