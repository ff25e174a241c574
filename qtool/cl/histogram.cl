/* One step of the radix search: two histograms of BINS digits. `out` starts as zeros. */

KERNEL histogram(global const uchar *data, uint count, Loading loading, uint shift,
                 uint first_prefix, uint second_prefix, global uint *out, global uint *totals) {
    local uint sums[COUNTERS], bins[2 * BINS];
    uint counts[COUNTERS] = {0};
    for (uint i = get_local_id(0); i < 2 * BINS; i += GROUP_SIZE) bins[i] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint start = get_global_id(0) * WIDTH; start < count;
         start += get_global_size(0) * WIDTH) {
        Vector in = load_vector(data, start, SOURCE.bits);
        UNROLLED(k, WIDTH) {
            if (!is_live(start, k, count)) continue;
            float x = get_input(&in, k, loading);
            uint key = qt_sort_key(x) >> shift;
            counts[NANS] += x != x;
            if (x == x && key / BINS == first_prefix) atomic_inc(bins + key % BINS);
            if (x == x && key / BINS == second_prefix) atomic_inc(bins + BINS + key % BINS);
        }
    }
    add_counts(totals, sums, counts); /* its barriers also complete the bins */
    for (uint i = get_local_id(0); i < 2 * BINS; i += GROUP_SIZE)
        if (bins[i]) atomic_add(out + i, bins[i]);
}
