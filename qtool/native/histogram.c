/* One step of the radix search for a percentile. */
#include "strip.h"

#define DIGIT_BITS 11
#define BINS (1 << DIGIT_BITS)

i32 histogram_chunk(const qt_op *op, qt_call *call) {
    float strip[STRIP] ALIGNED;
    /* Each value counts in one slot. NaNs and keys with neither prefix get a slot for each lane,
     * since increments of a single counter would wait for each other. */
    enum { NANS = 2 * BINS, OTHERS = NANS + LANES };
    u32 slots[STRIP] ALIGNED, counts[OTHERS + LANES] = {0};
    u32 shift = op->shift, first = op->prefixes[0], second = op->prefixes[1];
    for (i64 index = 0; index < call->count; index += STRIP) {
        i64 n = MIN(STRIP, call->count - index);
        const any_float *x = load_source(strip, op, call, index, n, true).data;
        EACH_PADDED(n) {
            u32 key = qt_sort_key(x[i]) >> shift, prefix = key >> DIGIT_BITS, digit = key % BINS;
            u32 slot = prefix == first    ? digit
                       : prefix == second ? BINS + digit
                                          : OTHERS + (u32)lane;
            slots[i] = x[i] != x[i] ? NANS + (u32)lane : slot;
        }
        for (i64 i = 0; i < n; i++) counts[slots[i]]++;
    }
    for (int lane = 0; lane < LANES; lane++) call->nans += counts[NANS + lane];
    memcpy(call->out, counts, BINS * sizeof(u32));
    memcpy((any_u32 *)call->out + BINS, counts + (first == second ? 0 : BINS), BINS * sizeof(u32));
    return 0;
}
