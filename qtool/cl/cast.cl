/* cast: SOURCE to TARGET, with the switches WRAP, ROUNDING and AS_ONNX. */

#if SOURCE_BITS == 64
typedef long Integer;
typedef ulong Unsigned;
#define get_integer(vector, k) ((long)get_wide(vector, k))
#else
typedef int Integer;
typedef uint Unsigned;
#define get_integer(vector, k) \
    (SOURCE.kind == QT_BOOL ? get(vector, k, SOURCE) != 0 : get(vector, k, SOURCE))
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

QT_INLINE float to_float32(const Vector *in, int k) {
    if (!qt_is_float(SOURCE)) return integer_to_float(get_integer(in, k));
#if HAS_FLOAT64
    if (SOURCE.bits == 64 && TARGET.bits < 32) return qt_float64_to_odd(as_double(get_wide(in, k)));
#endif
    return get_float(in, k, SOURCE);
}

QT_INLINE ulong to_float(const Vector *in, int k, int *saturated) {
    float x = to_float32(in, k);
#if HAS_FLOAT64
    if (TARGET.bits == 64) {
        Integer v = get_integer(in, k);
        if (!qt_is_float(SOURCE)) return as_ulong(IS_SIGNED ? (double)v : (double)(Unsigned)v);
        return x != x ? 0x7ff8000000000000ul : SOURCE.bits == 64 ? (ulong)v : as_ulong((double)x);
    }
    if (SOURCE.kind == QT_FLOAT && SOURCE.bits == 64 && TARGET.bits == 32) {
        uint code = qt_cast_float(x, TARGET, WRAP, AS_ONNX, saturated);
        *saturated = isinf(x) && !isinf(as_double(get_wide(in, k)));
        return code - (*saturated && !WRAP);
    }
#endif
    if (TARGET.bits == 32) return x != x ? QT_NAN_BITS : qt_bits(x); /* nothing else overflows it */
    return qt_cast_float(x, TARGET, WRAP, AS_ONNX, saturated);
}

QT_INLINE ulong float_to_integer(const Vector *in, int k, int *saturated) {
#if HAS_FLOAT64
    if (SOURCE.bits == 64)
        return qt_float64_to_integer(as_double(get_wide(in, k)), TARGET, ROUNDING, saturated);
#endif
    float x = get_float(in, k, SOURCE), whole = qt_round(x, ROUNDING);
    *saturated = qt_outside(whole, TARGET);
    whole = x != x ? 0.0f : whole;
    if (TARGET.bits < 32) return (int)fmin(fmax(whole, qt_lowest(TARGET)), qt_highest(TARGET));
    if (*saturated)
        return whole < 0.0f ? (ulong)qt_lowest_integer(TARGET) : qt_highest_integer(TARGET);
    if (TARGET.bits == 32) return TARGET.kind == QT_INT ? (uint)(int)whole : (uint)whole;
    return TARGET.kind == QT_INT ? (ulong)(long)whole : (ulong)whole;
}

QT_INLINE ulong integer_to_integer(Integer v, int *saturated) {
    Integer lowest = max(qt_lowest_integer(SOURCE), qt_lowest_integer(TARGET));
    Integer highest = min(qt_highest_integer(SOURCE), qt_highest_integer(TARGET));
    Integer clamped =
        IS_SIGNED ? min(max(v, lowest), highest) : (Integer)min((Unsigned)v, (Unsigned)highest);
    *saturated = clamped != v;
    v = WRAP ? v : clamped;
    return IS_SIGNED ? (ulong)(long)v : (ulong)(Unsigned)v;
}

/* Whether a value is not zero. By its bits, a subnormal is true on a device that flushes them. */
QT_INLINE int to_bool(const Vector *in, int k) {
    if (SOURCE.kind == QT_EXPONENT) return 1;
    int has_two_zeros = SOURCE.kind == QT_FLOAT && SOURCE.specials != QT_FNUZ;
    Unsigned counted = ~(Unsigned)0 >> (8 * sizeof(Unsigned) - SOURCE.bits + has_two_zeros);
    return (get_integer(in, k) & counted) != 0;
}

/* The stored bits of value k in TARGET. *lost_nan is set if it is NaN, and TARGET has none. */
QT_INLINE ulong convert(const Vector *in, int k, int *saturated, int *lost_nan) {
    if (TARGET.kind == QT_BOOL) return to_bool(in, k);
    int has_nan =
        TARGET.kind == QT_EXPONENT || (TARGET.kind == QT_FLOAT && TARGET.specials != QT_FINITE);
    int is_nan = qt_is_float(SOURCE) && isnan(get_float(in, k, SOURCE));
    *lost_nan = is_nan && !has_nan;
    if (qt_is_float(TARGET))
        return to_float(in, k, saturated) | (is_nan ? qt_nan_sign(SOURCE, TARGET, AS_ONNX) : 0);
    if (qt_is_float(SOURCE)) return float_to_integer(in, k, saturated);
    return integer_to_integer(get_integer(in, k), saturated);
}

KERNEL cast(global const uchar *data, uint count, global uchar *out, global uint *totals) {
    local uint sums[COUNTERS];
    uint counts[COUNTERS] = {0};
    Vector in[VECTORS];
    UNROLLED(v, VECTORS) in[v] = load_vector(data, load_start(v, count), SOURCE.bits);
    UNROLLED(v, VECTORS) {
        uint start = vector_start(v);
        if (!is_live(start, 0, count)) continue;
        Vector result;
        float x[WIDTH];
        UNROLLED(k, WIDTH) x[k] = to_float32(in + v, k);
        if (!narrow_vector(&result, x, TARGET)) {
            UNROLLED(k, WIDTH) {
                int saturated = 0, lost_nan = 0;
                put(&result, k, convert(in + v, k, &saturated, &lost_nan), TARGET.bits);
                counts[SATURATED] += saturated & is_live(start, k, count);
                counts[NANS] += lost_nan & is_live(start, k, count);
            }
        }
        store_vector(out, start, &result, TARGET.bits);
    }
    add_counts(totals, sums, counts);
}
