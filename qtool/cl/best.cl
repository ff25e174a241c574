/* Store each block's first cheapest candidate. With only one, `costs` is not read. */

KERNEL best(global const float *ranges, uint blocks, global const float *ratios, uint candidates,
            global const ulong *costs, Encoding encoding, global uchar *scales,
            global uchar *offsets, global uint *totals) {
    size_t block = get_global_id(0), cheapest = 0;
    if (block >= blocks) return;
    for (size_t k = 1; k < candidates; k++)
        if (costs[k * blocks + block] < costs[cheapest * blocks + block]) cheapest = k;
    float low = ranges[block], high = ranges[blocks + block];
    qt_fit fit = choose(low, high, ratios[cheapest], encoding);
    store_fit(scales, offsets, block, fit);
    if (choose(low, high, 1.0f, encoding).unfit) atomic_inc(totals + UNFIT);
    if (fit.subnormal) atomic_inc(totals + SUBNORMAL);
}
