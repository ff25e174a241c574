/* requantize-gemm on accumulators: SOURCE to TARGET. */

KERNEL stage(global const uchar *data, uint count, Grid grid, global const uchar *bias,
             global const uchar *multiplier, global const uchar *shift, Limits limits,
             global uchar *out, global uint *totals) {
    local uint sums[COUNTERS];
    uint counts[COUNTERS] = {0};
    Run in[RUNS];
    UNROLLED(run, RUNS) in[run] = load_run(data, load_start(run, count), SOURCE.bits);
    UNROLLED(run, RUNS) {
        uint start = run_start(run);
        if (!is_live(start, 0, count)) continue;
        Columns columns = load_columns(bias, multiplier, shift, grid, start, count);
        Run codes;
        UNROLLED(k, RUN) {
            int saturated;
            put(&codes, k, stage_code(get(in + run, k, SOURCE), &columns, k, limits, &saturated), TARGET.bits);
            counts[SATURATED] += saturated & is_live(start, k, count);
        }
        store_run(out, start, &codes, TARGET.bits);
    }
    add_counts(totals, sums, counts);
}
