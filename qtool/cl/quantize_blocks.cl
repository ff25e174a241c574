/* quantize with min-max parameters in one pass, where each block is `length` neighbouring values.
 * A team of work-items, whose size is a power of two, takes each block, and reads it the second
 * time from the cache. */

KERNEL quantize_blocks(global const uchar *data, uint count, Source source, uint length,
                       uint team_shift, Encoding encoding, global uchar *scales,
                       global uchar *offsets, global uchar *out, global uint *totals,
                       global Errors *partials) {
    local uint sums[COUNTERS], lows[GROUP], highs[GROUP];
    uint counts[COUNTERS] = {0};
    Errors errors = {{0.0f, 0.0f}, {0.0f, 0.0f}};
    uint item = get_local_id(0), team = item >> team_shift, member = item - (team << team_shift);
    uint block = (uint)get_group_id(0) * (GROUP >> team_shift) + team, step = RUN << team_shift;
    uint first = block * length + member * RUN, stop = min(block * length + length, count);

    uint2 range = 0;
    for (uint start = first; start < stop; start += step) {
        Run in = load_run(data, start, SOURCE.bits);
        range = widened_range(range, &in, source, start, count);
    }
    lows[item] = highs[item] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    atomic_max(lows + team, range.x);
    atomic_max(highs + team, range.y);
    barrier(CLK_LOCAL_MEM_FENCE);

    qt_fit fit = choose(as_float(lows[team]), as_float(highs[team]), 1.0f, encoding);
    if (member == 0 && first < stop) {
        store_fit(scales, offsets, block, fit);
        counts[UNFIT] = fit.unfit, counts[SUBNORMAL] = fit.subnormal;
    }
    Parameters parameters;
    parameters.scales.word[0] = fit.stored, parameters.offsets.word[0] = (int)fit.offset;
    for (uint start = first; start < stop; start += step) {
        Run in = load_run(data, start, SOURCE.bits);
        Run codes = quantize_run(&in, &parameters, source, encoding, start, count, counts, &errors);
        store_run(out, start, &codes, CODES.bits);
    }
    add_counts(totals, sums, counts);
#if STATS
    local Errors all[GROUP];
    store_errors(partials, all, errors);
#endif
}
