/* quantize, with the parameters that `scales` and `offsets` hold. */

KERNEL quantize(global const uchar *data, uint count, Loading loading, Grid grid, Encoding encoding,
                global const uchar *scales, global const uchar *offsets, global uchar *out,
                global uint *totals, global Errors *partials) {
    local uint sums[COUNTERS];
    uint counts[COUNTERS] = {0};
    Errors errors = {{0.0f, 0.0f}, {0.0f, 0.0f}};
    Vector in[VECTORS];
    Parameters parameters[VECTORS];
    load_with_parameters(in, parameters, data, SOURCE.bits, scales, offsets, grid, count);
    UNROLLED(v, VECTORS) {
        uint start = vector_start(v);
        if (!is_live(start, 0, count)) continue;
        Vector codes = quantize_vector(in + v, parameters + v, loading, encoding, start, count,
                                       counts, &errors);
        store_vector(out, start, &codes, CODES.bits);
    }
    add_counts(totals, sums, counts);
#if STATS
    local Errors all[GROUP_SIZE];
    store_errors(partials, all, errors);
#endif
}
