/* dequantize: CODES to TARGET, with the switch DISTRIBUTE. */

KERNEL dequantize(global const uchar *data, uint count, Grid grid, Encoding encoding,
                  global const uchar *scales, global const uchar *offsets, global uchar *out,
                  global uint *totals) {
    local uint sums[COUNTERS];
    uint counts[COUNTERS] = {0};
    Vector in[VECTORS];
    Parameters parameters[VECTORS];
    load_with_parameters(in, parameters, data, CODES.bits, scales, offsets, grid, count);
    UNROLLED(v, VECTORS) {
        uint start = vector_start(v);
        if (!is_live(start, 0, count)) continue;
        Vector result;
        float x[WIDTH];
        UNROLLED(k, WIDTH) {
            float scale = get_scale(parameters + v, k, encoding);
            float offset = get_offset(parameters + v, k, encoding);
            x[k] = qt_dequantize(get_float(in + v, k, CODES), scale, offset, DISTRIBUTE);
        }
        if (!narrow_vector(&result, x, TARGET)) {
            UNROLLED(k, WIDTH) {
                int overflows;
                put(&result, k, qt_cast_float(x[k], TARGET, 1, 0, &overflows), TARGET.bits);
                overflows |= isinf(x[k]);
                int was_finite = CODES.specials != QT_IEEE || isfinite(get_float(in + v, k, CODES));
                counts[SATURATED] += overflows & was_finite & is_live(start, k, count);
            }
        }
        store_vector(out, start, &result, TARGET.bits);
    }
    add_counts(totals, sums, counts);
}
