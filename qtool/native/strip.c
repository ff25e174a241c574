/* Widening loads and narrowing stores: one piece for each type. */
#include "strip.h"

#define TO(type) ((any_##type *)out)[i]

/* A copy of a last, partial vector, filled up with zeros. */
QT_INLINE const void *last_vector(Words *copy, const void *data, qt_type t, i64 n) {
    *copy = (Words){0};
    memcpy(copy, address(data, t, n - n % LANES), (n % LANES * t.bits + 7) / 8);
    return copy;
}

QT_INLINE void load_whole_codes(i32 *strip, const void *data, qt_type t, i64 n) {
    EACH_VECTOR(n) { *(Ints *)(strip + at) = load_codes(data, t, at); }
}

const any_i32 *load_integers(i32 *strip, const void *data, qt_type t, i64 n) {
    if (t.bits == 32 && n % LANES == 0) return data;
    Words copy;
    i64 whole = n - n % LANES;
    IF_INTEGER(t, load_whole_codes(strip, data, T, whole)) {
        load_whole_codes(strip, data, BOOL, whole);
    }
    if (whole < n) *(Ints *)(strip + whole) = load_codes(last_vector(&copy, data, t, n), t, 0);
    while (n % LANES) strip[n++] = 0;
    return strip;
}

QT_INLINE void load_whole_values(float *strip, const void *data, qt_type t, i64 n) {
    EACH_VECTOR(n) { *(Floats *)(strip + at) = load_values(data, t, at); }
}

/* A small float with no loop of its own. Inlined after the others, GCC does not vectorise it. */
__attribute__((noinline)) static void load_small_floats(float *strip, const void *data, qt_type t,
                                                        i64 n) {
    i32 codes[STRIP] ALIGNED;
    load_integers(codes, data, UINT(t.bits), n);
    qt_type small = small_float(t);
    EACH(n) strip[i] = qt_widen((u32)codes[i], small);
}

static void load_vectors(float *strip, const void *data, qt_type t, i64 n) {
    IF_TYPE(t, E8M0, load_whole_values(strip, data, T, n))
    IF_TYPE(t, BOOL, load_whole_values(strip, data, T, n))
    IF_COMMON_TYPE(t, load_whole_values(strip, data, T, n)) {
        load_small_floats(strip, data, t, n);
    }
}

const any_float *load_floats(float *strip, const void *data, qt_type t, i64 n, float pad) {
    if (qt_same_element(t, FLOAT32) && n % LANES == 0) return data;
    if (t.bits == 64) {
        EACH(n) strip[i] = (float)((const any_double *)data)[i];
    } else {
        Words copy;
        i64 whole = n - n % LANES;
        load_vectors(strip, data, t, whole);
        if (whole < n) load_vectors(strip + whole, last_vector(&copy, data, t, n), t, LANES);
    }
    while (n % LANES) strip[n++] = pad;
    return strip;
}

Values load_source(float *strip, const qt_op *op, const qt_call *call, i64 index, i64 n,
                   bool widen) {
    qt_type t = op->source;
    const void *data = address(call->data, t, index);
    if (!widen && n % LANES == 0 && (qt_same_element(t, FLOAT16) || qt_same_element(t, BFLOAT16)))
        return (Values){data, t};
    const any_float *x = load_floats(strip, data, t, n, NAN);
    float scale = (float)op->source_scale, offset = (float)op->source_offset;
    if (scale == 1 && offset == 0) return (Values){x, FLOAT32};
    EACH_PADDED(n) strip[i] = qt_dequantize(x[i], scale, offset, 0);
    return (Values){strip, FLOAT32};
}

void store_codes(void *out, i32 bits, const any_i32 *codes, i64 n) {
    if (bits == 2) {
        any_u32 fours[STRIP / 4] ALIGNED;
        fours[(n - 1) / 4] = 0;
        EACH(n) ((any_u8 *)fours)[i] = codes[i] & 3;
        EACH((n + 3) / 4)
            TO(u8) = (uint8_t)(fours[i] | fours[i] >> 6 | fours[i] >> 12 | fours[i] >> 18);
    } else if (bits == 4) {
        any_u16 pairs[STRIP / 2] ALIGNED;
        pairs[(n - 1) / 2] = 0;
        EACH(n) ((any_u8 *)pairs)[i] = (uint8_t)codes[i];
        EACH((n + 1) / 2) TO(u8) = (pairs[i] & 0x0f) | (pairs[i] >> 4 & 0xf0);
    } else if (bits == 8) {
        EACH(n) TO(u8) = (uint8_t)codes[i];
    } else if (bits == 16) {
        EACH(n) TO(u16) = (uint16_t)codes[i];
    } else if (bits == 32) {
        memcpy(out, codes, n * 4);
    } else {
        EACH(n) TO(i64) = codes[i];
    }
}

QT_INLINE i64 narrow(i32 *codes, qt_type t, const any_float *values, i64 n, i32 wrap, i32 as_onnx) {
    i32 overflows[LANES] = {0};
    EACH_PADDED(n) {
        i32 outside;
        codes[i] = (i32)qt_cast_float(values[i], t, wrap, as_onnx, &outside);
        overflows[lane] += outside;
    }
    return sum_lanes(overflows);
}

i64 store_floats(void *out, qt_type t, const any_float *values, i64 n, bool wrap, bool as_onnx) {
    i32 codes[STRIP] ALIGNED;
    i64 overflows;
    IF_WIDE_FLOAT(t, overflows = narrow(codes, T, values, n, wrap, false))
    IF_TYPE(t, E8M0, overflows = narrow(codes, T, values, n, wrap, as_onnx))
    WITH_SMALL_FLOAT(t, overflows = narrow(codes, T, values, n, wrap, as_onnx))
    store_codes(out, t.bits, codes, n);
    return overflows;
}
