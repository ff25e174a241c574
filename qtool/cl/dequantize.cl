/* dequantize: CODES to TARGET, with the switch DISTRIBUTE. */

KERNEL dequantize(global const uchar *data, uint count, Grid grid, Encoding encoding,
                  global const uchar *scales, global const uchar *offsets, global uchar *out,
                  global uint *totals) {
    local uint sums[COUNTERS];
    uint counts[COUNTERS] = {0};
    Run in[RUNS];
    Parameters parameters[RUNS];
    UNROLLED(run, RUNS) {
        in[run] = load_run(data, load_start(run, count), CODES.bits);
        parameters[run] = load_parameters(scales, offsets, grid, load_start(run, count), count);
    }
    UNROLLED(run, RUNS) {
        uint start = run_start(run);
        if (!is_live(start, 0, count)) continue;
        Run result;
        float x[RUN];
        UNROLLED(k, RUN) {
            float scale = get_scale(parameters + run, k, encoding);
            float offset = get_offset(parameters + run, k, encoding);
            x[k] = qt_dequantize(get_float(in + run, k, CODES), scale, offset, DISTRIBUTE);
        }
        if (!narrow_run(&result, x, TARGET)) {
            UNROLLED(k, RUN) {
                int overflows;
                put(&result, k, qt_cast_float(x[k], TARGET, 1, 0, &overflows), TARGET.bits);
                overflows |= isinf(x[k]);
                int was_finite = CODES.specials != QT_IEEE || isfinite(get_float(in + run, k, CODES));
                counts[SATURATED] += overflows & was_finite & is_live(start, k, count);
            }
        }
        store_run(out, start, &result, TARGET.bits);
    }
    add_counts(totals, sums, counts);
}
