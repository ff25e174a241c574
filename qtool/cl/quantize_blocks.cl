/* quantize with min-max parameters in one pass, where each block is `length` neighbouring values.
 * A team of work-items, whose size is a power of two, takes each block, and goes back through it
 * for the codes: the last vector is still in registers, and the others are in the cache. */

#if PTX
/* The value that another lane of the warp has: the one whose number differs in these bits. */
QT_INLINE uint from_lane(uint value, uint bits) {
    __asm__ volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, 0xffffffff;" : "+r"(value) : "r"(bits));
    return value;
}
#endif

KERNEL quantize_blocks(global const uchar *data, uint count, Loading loading, uint length,
                       uint team_shift, Encoding encoding, global uchar *scales,
                       global uchar *offsets, global uchar *out, global uint *totals,
                       global Errors *partials) {
    local uint sums[COUNTERS], lows[GROUP_SIZE], highs[GROUP_SIZE];
    uint counts[COUNTERS] = {0};
    Errors errors = {{0.0f, 0.0f}, {0.0f, 0.0f}};
    uint item = get_local_id(0), team = item >> team_shift, member = item - (team << team_shift);
    uint block = (uint)get_group_id(0) * (GROUP_SIZE >> team_shift) + team,
         step = WIDTH << team_shift;
    uint first = block * length + member * WIDTH, stop = min(block * length + length, count);

    uint2 range = 0;
    uint start = first;
    Vector in;
    for (; start < stop; start += step) {
        in = load_vector(data, start, SOURCE.bits);
        range = widened_range(range, &in, loading, start, count);
    }
    lows[item] = highs[item] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
#if PTX /* a warp's members first agree among themselves */
    for (uint apart = 1; apart < min(1u << team_shift, 32u); apart *= 2)
        range = (uint2)(max(range.x, from_lane(range.x, apart)),
                        max(range.y, from_lane(range.y, apart)));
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
        Vector codes =
            quantize_vector(&in, &parameters, loading, encoding, start, count, counts, &errors);
        store_vector(out, start, &codes, CODES.bits);
        if (start > first) in = load_vector(data, start - step, SOURCE.bits);
    }
    add_counts(totals, sums, counts);
#if STATS
    local Errors all[GROUP_SIZE];
    store_errors(partials, all, errors);
#endif
}
