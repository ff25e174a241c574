/* cast: SOURCE to TARGET, with the switches WRAP and ROUNDING. */

#if SOURCE_BITS == 64
typedef long Integer;
typedef ulong Unsigned;
#define get_integer(run, k) ((long)get_wide(run, k))
#else
typedef int Integer;
typedef uint Unsigned;
#define get_integer(run, k) (SOURCE.kind == QT_BOOL ? get(run, k, SOURCE) != 0 : get(run, k, SOURCE))
#endif

#define IS_SIGNED (SOURCE.kind == QT_INT)

/* A float32 that rounds to TARGET as the integer does. For a narrower TARGET, what lies beyond
 * 24 bits is folded into the last one (rounding to odd), so that it is not rounded twice. */
QT_INLINE float integer_to_float(Integer v) {
    if (SOURCE.bits < 32 || TARGET.bits == 32) return IS_SIGNED ? (float)v : (float)(Unsigned)v;
    Unsigned magnitude = IS_SIGNED && v < 0 ? 0 - (Unsigned)v : (Unsigned)v;
    int dropped = max(SOURCE.bits - 24 - (int)clz(magnitude), 0);
    Unsigned kept = magnitude >> dropped;
    float x = (float)((uint)kept | (kept << dropped != magnitude)) * qt_power(dropped);
    return IS_SIGNED && v < 0 ? -x : x;
}

QT_INLINE float to_float32(const Run *in, int k) {
    if (SOURCE.kind != QT_FLOAT) return integer_to_float(get_integer(in, k));
#if HAS_FLOAT64
    if (SOURCE.bits == 64 && TARGET.bits < 32) return qt_float64_to_odd(as_double(get_wide(in, k)));
#endif
    return get_float(in, k, SOURCE);
}

QT_INLINE ulong to_float(const Run *in, int k, int *saturated) {
    float x = to_float32(in, k);
#if HAS_FLOAT64
    if (TARGET.bits == 64) {
        Integer v = get_integer(in, k);
        if (SOURCE.kind != QT_FLOAT) return as_ulong(IS_SIGNED ? (double)v : (double)(Unsigned)v);
        return x != x ? 0x7ff8000000000000ul : SOURCE.bits == 64 ? (ulong)v : as_ulong((double)x);
    }
    if (SOURCE.kind == QT_FLOAT && SOURCE.bits == 64 && TARGET.bits == 32) {
        uint code = qt_cast_float(x, TARGET, WRAP, 0, saturated);
        *saturated = isinf(x) && !isinf(as_double(get_wide(in, k)));
        return code - (*saturated && !WRAP);
    }
#endif
    return qt_cast_float(x, TARGET, WRAP, 0, saturated);
}

QT_INLINE ulong float_to_integer(const Run *in, int k, int *saturated) {
#if HAS_FLOAT64
    if (SOURCE.bits == 64)
        return qt_float64_to_integer(as_double(get_wide(in, k)), TARGET, ROUNDING, saturated);
#endif
    float x = get_float(in, k, SOURCE), whole = qt_round(x, ROUNDING);
    *saturated = qt_outside(whole, TARGET);
    whole = x != x ? 0.0f : whole;
    if (TARGET.bits < 32) return (int)fmin(fmax(whole, qt_lowest(TARGET)), qt_highest(TARGET));
    if (*saturated) return whole < 0.0f ? (ulong)qt_lowest_integer(TARGET) : qt_highest_integer(TARGET);
    if (TARGET.bits == 32) return TARGET.kind == QT_INT ? (uint)(int)whole : (uint)whole;
    return TARGET.kind == QT_INT ? (ulong)(long)whole : (ulong)whole;
}

QT_INLINE ulong integer_to_integer(Integer v, int *saturated) {
    Integer lowest = max(qt_lowest_integer(SOURCE), qt_lowest_integer(TARGET));
    Integer highest = min(qt_highest_integer(SOURCE), qt_highest_integer(TARGET));
    Integer clamped = IS_SIGNED ? min(max(v, lowest), highest) : (Integer)min((Unsigned)v, (Unsigned)highest);
    *saturated = clamped != v;
    v = WRAP ? v : clamped;
    return IS_SIGNED ? (ulong)(long)v : (ulong)(Unsigned)v;
}

QT_INLINE ulong convert(const Run *in, int k, int *saturated, int *is_nan) {
    /* By its bits, a subnormal is true on a device that flushes them too. */
    Unsigned magnitude = ~(Unsigned)0 >> (8 * sizeof(Unsigned) - SOURCE.bits + (SOURCE.kind == QT_FLOAT));
    if (TARGET.kind == QT_BOOL) return (get_integer(in, k) & magnitude) != 0;
    if (TARGET.kind == QT_FLOAT) return to_float(in, k, saturated);
    if (SOURCE.kind != QT_FLOAT) return integer_to_integer(get_integer(in, k), saturated);
    *is_nan = isnan(get_float(in, k, SOURCE));
    return float_to_integer(in, k, saturated);
}

KERNEL cast(global const uchar *data, uint count, global uchar *out, global uint *totals) {
    local uint sums[COUNTERS];
    uint counts[COUNTERS] = {0};
    Run in[RUNS];
    UNROLLED(run, RUNS) in[run] = load_run(data, load_start(run, count), SOURCE.bits);
    UNROLLED(run, RUNS) {
        uint start = run_start(run);
        if (!is_live(start, 0, count)) continue;
        Run result;
        float x[RUN];
        UNROLLED(k, RUN) x[k] = to_float32(in + run, k);
        if (!narrow_run(&result, x, TARGET)) {
            UNROLLED(k, RUN) {
                int saturated = 0, is_nan = 0;
                put(&result, k, convert(in + run, k, &saturated, &is_nan), TARGET.bits);
                counts[SATURATED] += saturated & is_live(start, k, count);
                counts[NANS] += is_nan & is_live(start, k, count);
            }
        }
        store_run(out, start, &result, TARGET.bits);
    }
    add_counts(totals, sums, counts);
}
