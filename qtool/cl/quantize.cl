/* quantize, with the parameters that `scales` and `offsets` hold. */

KERNEL quantize(global const uchar *data, uint count, Source source, Grid grid, Encoding encoding,
                global const uchar *scales, global const uchar *offsets, global uchar *out,
                global uint *totals, global Errors *partials) {
    local uint sums[COUNTERS];
    uint counts[COUNTERS] = {0};
    Errors errors = {{0.0f, 0.0f}, {0.0f, 0.0f}};
    Run in[RUNS];
    Parameters parameters[RUNS];
    UNROLLED(run, RUNS) {
        in[run] = load_run(data, load_start(run, count), SOURCE.bits);
        parameters[run] = load_parameters(scales, offsets, grid, load_start(run, count), count);
    }
    UNROLLED(run, RUNS) {
        uint start = run_start(run);
        if (!is_live(start, 0, count)) continue;
        Run codes = quantize_run(in + run, parameters + run, source, encoding, start, count, counts, &errors);
        store_run(out, start, &codes, CODES.bits);
    }
    add_counts(totals, sums, counts);
#if STATS
    local Errors all[GROUP];
    store_errors(partials, all, errors);
#endif
}
