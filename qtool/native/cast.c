/* cast. A strip holds int32, float32, int64 or float64: the narrowest that keeps its values exact.
 */
#include "dequantize.h"
#include "pack.h"
#include "quantize.h"

/* Where a cast is a quantize or dequantize, these are the parameters of every value. */
static const float ONE = 1, ZERO = 0;

typedef struct {
    const qt_op *op;
    qt_call *call;
    void *out;
    i64 n;
    Traffic traffic;
} Cast;

#define TO_BOOL(c, values) EACH((c)->n)((any_u8 *)(c)->out)[i] = (values)[i] != 0

static bool fits_int32(qt_type t) { return t.bits < 32 || qt_same_element(t, INT(32)); }

static void store_wide_codes(const Cast *c, const any_i64 *codes) {
    i32 low[STRIP] ALIGNED;
    i64 n = c->n;
    if (c->op->target.bits == 64) {
        memcpy(c->out, codes, n * sizeof(i64));
        return;
    }
    EACH(n) low[i] = (i32)codes[i];
    store_codes(c->out, c->op->target.bits, low, n);
}

/* ---- From floats ---- */

/* False if a value is NaN or beyond the type. */
QT_INLINE bool narrow_ordinary(const Cast *c, i32 *codes, const any_float *x, qt_type t) {
    Ints largest = {0};
    Traffic traffic = c->traffic;
    i64 n = c->n;
    EACH_VECTOR(n) {
        move_traffic(&traffic, at);
        largest = keep_largest(largest, load_values(x, FLOAT32, at));
        EACH_LANE codes[i] = (i32)qt_narrow(x[i], t);
    }
    return max_lanes(largest) <= magnitude_bits(qt_highest(t));
}

/* What fills up the last vector, so that it adds nothing to the tally of a cast to this type. */
static float padding(qt_type t) { return t.kind == QT_FLOAT ? 0 : t.kind == QT_EXPONENT ? 1 : NAN; }

/* `x` is filled up to whole vectors with `padding`. */
static void float32_to_float(const Cast *c, const any_float *x) {
    qt_type t = c->op->target;
    i32 codes[STRIP] ALIGNED;
    i64 n = c->n;
    bool ordinary = false;
    if (t.kind == QT_FLOAT && t.bits < 32) {
        IF_TYPE(t, FLOAT16, ordinary = narrow_ordinary(c, codes, x, T))
        IF_TYPE(t, BFLOAT16, ordinary = narrow_ordinary(c, codes, x, T))
        WITH_SMALL_FLOAT(t, ordinary = narrow_ordinary(c, codes, x, T))
    }
    if (ordinary) {
        store_codes(c->out, t.bits, codes, n);
        return;
    }
    c->call->saturated += store_floats(c->out, t, x, n, c->op->wrap, c->op->as_onnx);
    if (t.kind == QT_FLOAT && t.specials == QT_FINITE) {
        i32 nans = 0;
        EACH(n) nans += x[i] != x[i];
        c->call->nans += nans;
    }
}

QT_INLINE void float64_to_integer(const Cast *c, const any_double *x, i32 rounding) {
    i64 codes[STRIP] ALIGNED, n = c->n, saturated = 0, nans = 0;
    qt_type t = c->op->target;
    EACH(n) {
        i32 outside;
        codes[i] = qt_float64_to_integer(x[i], t, rounding, &outside);
        saturated += outside;
        nans += x[i] != x[i];
    }
    c->call->saturated += saturated;
    c->call->nans += nans;
    store_wide_codes(c, codes);
}

static void float64_to_float32(const Cast *c, const any_double *x) {
    i64 n = c->n;
    any_u32 *out = c->out;
    i32 largest = 0;
    EACH(n) {
        i32 magnitude = magnitude_bits((float)x[i]);
        largest = MAX(largest, magnitude);
        out[i] = qt_bits((float)x[i]);
    }
    if (largest < (i32)QT_INFINITY_BITS) return;
    i32 overflows = 0, step_back = !c->op->wrap; /* the largest finite value precedes infinity */
    EACH(n) {
        float nearest = (float)x[i];
        i32 over = (qt_abs(nearest) == INFINITY) & (fabs(x[i]) != INFINITY);
        overflows += over;
        out[i] = nearest != nearest ? QT_NAN_BITS : qt_bits(nearest) - (over & step_back);
    }
    c->call->saturated += overflows;
}

static void from_float64(const Cast *c, const any_double *x) {
    qt_type t = c->op->target;
    i64 n = c->n;
    if (t.kind == QT_BOOL) {
        TO_BOOL(c, x);
    } else if (!qt_is_float(t)) {
        WITH_ROUNDING(c->op->rule.rounding, float64_to_integer(c, x, ROUNDING))
    } else if (t.bits == 64) {
        any_double *out = c->out;
        EACH(n) out[i] = x[i] != x[i] ? NAN : x[i];
    } else if (t.bits == 32) {
        float64_to_float32(c, x);
    } else {
        float odd[STRIP] ALIGNED;
        EACH(n) odd[i] = qt_float64_to_odd(x[i]);
        while (n % LANES) odd[n++] = padding(t);
        float32_to_float(c, odd);
    }
}

static void from_float32(const Cast *c, const void *data) {
    qt_type t = c->op->target;
    float strip[STRIP] ALIGNED;
    i64 n = c->n;
    if (t.kind == QT_FLOAT && (t.bits == 16 || t.bits == 32) &&
        dequantize_quickly(c->out, c->op, &(Codes){data, &ONE, &ZERO, n, EVERY_VALUE}, c->traffic))
        return;
    const any_float *x = load_floats(strip, data, c->op->source, n, padding(t));
    if (t.kind == QT_BOOL) {
        TO_BOOL(c, x);
    } else if (qt_is_float(t) && t.bits <= 32) {
        float32_to_float(c, x);
    } else if (fits_int32(t)) {
        qt_rule rule = {1, QT_OFFSET_AFTER, c->op->rule.rounding};
        Operands in = {{x, FLOAT32}, &ONE, &ONE, &ZERO, n, EVERY_VALUE, true};
        quantize_into(c->out, &in, t, rule, c->traffic, c->call);
    } else {
        double wide[STRIP] ALIGNED;
        EACH(n) wide[i] = x[i];
        from_float64(c, wide);
    }
}

/* ---- From integers ---- */

/* `x` holds the bits of uint64 values if the source has that type. */
static void from_int64(const Cast *c, const any_i64 *x) {
    qt_type t = c->op->target;
    i64 n = c->n;
    bool is_unsigned = c->op->source.kind == QT_UINT;
    if (t.kind == QT_BOOL) {
        TO_BOOL(c, x);
    } else if (qt_is_float(t)) {
        double wide[STRIP] ALIGNED;
        if (t.bits == 64 && is_unsigned) {
            EACH(n) wide[i] = (double)(u64)x[i];
        } else if (t.bits == 64) {
            EACH(n) wide[i] = (double)x[i];
        } else if (is_unsigned) {
            EACH(n) wide[i] = qt_integer_to_odd(x[i], 1);
        } else {
            EACH(n) wide[i] = qt_integer_to_odd(x[i], 0);
        }
        from_float64(c, wide);
    } else {
        /* Flipping the top bit orders unsigned values as signed ones. */
        i64 flip = is_unsigned ? INT64_MIN : 0, codes[STRIP] ALIGNED, saturated = 0;
        i64 lowest = is_unsigned ? INT64_MIN : qt_lowest_integer(t);
        i64 highest = (i64)MIN(qt_highest_integer(t), is_unsigned ? UINT64_MAX : INT64_MAX) ^ flip;
        EACH(n) {
            i64 value = x[i] ^ flip, above = MAX(value, lowest), clamped = MIN(above, highest);
            saturated += clamped != value;
            codes[i] = clamped ^ flip;
        }
        c->call->saturated += saturated;
        store_wide_codes(c, c->op->wrap ? x : codes);
    }
}

#ifdef PACKED
/* A value that has wrapped lies within the limits, so the packer does not count it again. */
QT_INLINE i64 pack_integers(const Cast *c, const any_i32 *x, i32 lowest, i32 highest, bool wrap) {
    Packer p = packer(c->out, c->op->target.bits, lowest, highest);
    Traffic traffic = c->traffic;
    Ints wrapped = {0};
    for (i64 first = 0, n = c->n; first < n; first += PACKED) {
        Ints codes[4];
        UNROLLED for (i64 k = 0; k < 4; k++) {
            move_traffic(&traffic, first + k * LANES);
            Ints values = codes[k] = ((const Ints *)(x + first))[k];
            if (wrap)
                codes[k] = ((Ints)((Words)values - (u32)lowest) & (highest - lowest)) + lowest;
            wrapped -= codes[k] != values;
        }
        pack(&p, first, codes);
    }
    return count_clamped(&p, c->n) + sum_lanes((const i32 *)&wrapped);
}
#endif

static void int32_to_integer(const Cast *c, const any_i32 *x) {
    qt_type t = c->op->target;
    i32 lowest = (i32)MAX(qt_lowest_integer(t), INT32_MIN),
        highest = (i32)MIN(qt_highest_integer(t), INT32_MAX);
#ifdef PACKED
    if (can_pack(t, c->n)) {
        if (c->op->wrap) c->call->saturated += pack_integers(c, x, lowest, highest, true);
        else c->call->saturated += pack_integers(c, x, lowest, highest, false);
        return;
    }
#endif
    i32 codes[STRIP] ALIGNED, saturated[LANES] = {0};
    Traffic traffic = c->traffic;
    i64 n = c->n;
    EACH_VECTOR(n) {
        move_traffic(&traffic, at);
        EACH_LANE {
            i32 value = x[i], above = MAX(value, lowest), clamped = MIN(above, highest);
            saturated[lane] += clamped != value;
            codes[i] = clamped;
        }
    }
    c->call->saturated += sum_lanes(saturated);
    store_codes(c->out, t.bits, c->op->wrap ? x : codes, n);
}

static void from_int32(const Cast *c, const void *data) {
    qt_type source = c->op->source, t = c->op->target;
    i64 n = c->n;
    /* Float32 holds 16-bit values exactly, and rounds wider ones once if it is the target. */
    if (qt_is_float(t) && (source.bits <= 16 || t.bits == 32)) {
        from_float32(c, data);
        return;
    }
    i32 strip[STRIP] ALIGNED;
    const any_i32 *x = load_integers(strip, data, source, n);
    if (t.kind == QT_BOOL) {
        TO_BOOL(c, x);
    } else if (qt_is_float(t)) {
        double wide[STRIP] ALIGNED;
        EACH(n) wide[i] = x[i];
        from_float64(c, wide);
    } else {
        int32_to_integer(c, x);
    }
}

/* Gives each NaN that has been written its `qt_nan_sign`, which is the top bit of its code. */
static void sign_nans(const Cast *c, const void *data) {
    float strip[STRIP] ALIGNED;
    const any_float *x = load_floats(strip, data, c->op->source, c->n, 0);
    for (i64 i = 0, bits = c->op->target.bits, top = bits - 1; i < c->n; i++, top += bits)
        if (x[i] != x[i]) ((any_u8 *)c->out)[top / 8] |= 1 << top % 8;
}

i32 cast_chunk(const qt_op *op, qt_call *call) {
    qt_type source = op->source;
    Output output;
    output_start(&output, op, call);
    for (i64 index = 0; index < call->count; index += STRIP) {
        const void *data = address(call->data, source, index);
        i64 n = MIN(STRIP, call->count - index);
        Cast c = {op, call, output_next(&output, index, n), n, traffic_at(&output, index, 0)};
        if (qt_is_float(source)) {
            source.bits == 64 ? from_float64(&c, data) : from_float32(&c, data);
            if (qt_nan_sign(source, op->target, op->as_onnx)) sign_nans(&c, data);
        } else if (fits_int32(source)) {
            from_int32(&c, data);
        } else if (source.bits == 64) {
            from_int64(&c, data);
        } else {
            i64 wide[STRIP] ALIGNED;
            EACH(n) wide[i] = ((const any_u32 *)data)[i];
            from_int64(&c, wide);
        }
    }
    output_finish(&output);
    return 0;
}
