/* quantize with min-max parameters in one pass, where each block is `length` neighbouring values.
 * A team of work-items, whose size is a power of two, takes each block, and goes back through it
 * for the codes: the last run is still in registers, and the others are in the cache. */

#if PTX
/* The value that another lane of the warp has: the one whose number differs in these bits. */
QT_INLINE uint from_lane(uint value, uint bits) {
    __asm__ volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, 0xffffffff;" : "+r"(value) : "r"(bits));
    return value;
}
#endif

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
    uint start = first;
    Run in;
    for (; start < stop; start += step) {
        in = load_run(data, start, SOURCE.bits);
        range = widened_range(range, &in, source, start, count);
    }
    lows[item] = highs[item] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
#if PTX /* a warp's members first agree among themselves */
    for (uint apart = 1; apart < min(1u << team_shift, 32u); apart *= 2)
        range = (uint2)(max(range.x, from_lane(range.x, apart)), max(range.y, from_lane(range.y, apart)));
#endif
    if (!PTX || member % 32 == 0) {
        atomic_max(lows + team, range.x);
        atomic_max(highs + team, range.y);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    qt_fit fit = choose(as_float(lows[team]), as_float(highs[team]), 1.0f, encoding);
    if (member == 0 && first < stop) {
        store_fit(scales, offsets, block, fit);
        counts[UNFIT] = fit.unfit, counts[SUBNORMAL] = fit.subnormal;
    }
    Parameters parameters;
    parameters.scales.word[0] = fit.stored, parameters.offsets.word[0] = (int)fit.offset;
    while (start > first) {
        start -= step;
        Run codes = quantize_run(&in, &parameters, source, encoding, start, count, counts, &errors);
        store_run(out, start, &codes, CODES.bits);
        if (start > first) in = load_run(data, start - step, SOURCE.bits);
    }
    add_counts(totals, sums, counts);
#if STATS
    local Errors all[GROUP];
    store_errors(partials, all, errors);
#endif
}
