/* Widening loads and narrowing stores: one piece for each type. */
#include "tile.h"

#if defined(__AVX512F__)
#include <immintrin.h>
#define widen_halves(to, from) _mm512_storeu_ps(to, _mm512_cvtph_ps(_mm256_loadu_si256(from)))
#define narrow_halves(to, from) _mm256_storeu_si256(to, _mm512_cvtps_ph(_mm512_loadu_ps(from), 0))
#elif defined(__F16C__)
#include <immintrin.h>
#define widen_halves(to, from) _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128(from)))
#define narrow_halves(to, from) _mm_storeu_si128(to, _mm256_cvtps_ph(_mm256_loadu_ps(from), 0))
#elif defined(__aarch64__)
#include <arm_neon.h>
#define widen_halves(to, from) vst1q_f32(to, vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))))
#define narrow_halves(to, from)                                                                    \
    vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(vreinterpretq_f32_u8(vld1q_u8(from)))))
#endif

#define EACH(n) VECTORISED for (i64 i = 0; i < (n); i++)
#define FROM(type) ((const any_##type *)data)[i]
#define TO(type) ((any_##type *)out)[i]

/* Four-bit values, one to a byte and sign-extended if they are signed integers. */
static const void *unpack(any_u16 *pairs, const void *data, qt_type t, i64 n) {
    EACH((n + 1) / 2) {
        uint16_t pair = (FROM(u8) | FROM(u8) << 4) & 0x0f0f;
        pairs[i] = t.kind == QT_INT ? pair | (pair & 0x0808) * 0x1e : pair;
    }
    return pairs;
}

#define WIDEN_INTEGERS(tile)                                                                       \
    any_u16 pairs[TILE / 2] ALIGNED;                                                               \
    if (t.bits == 4) data = unpack(pairs, data, t, n);                                             \
    if (t.kind == QT_BOOL) { EACH(n) tile[i] = FROM(u8) != 0; }                                    \
    else if (t.bits <= 8 && t.kind == QT_INT) { EACH(n) tile[i] = FROM(i8); }                      \
    else if (t.bits <= 8) { EACH(n) tile[i] = FROM(u8); }                                          \
    else if (t.bits == 16 && t.kind == QT_INT) { EACH(n) tile[i] = FROM(i16); }                    \
    else if (t.bits == 16) { EACH(n) tile[i] = FROM(u16); }                                        \
    else { EACH(n) tile[i] = FROM(i32); }

const any_i32 *load_integers(i32 *tile, const void *data, qt_type t, i64 n) {
    if (t.bits == 32 && n % LANES == 0) return data;
    WIDEN_INTEGERS(tile)
    while (n % LANES) tile[n++] = 0;
    return tile;
}

static void load_halves(float *tile, const any_u16 *halves, i64 n) {
    i64 i = 0;
#ifdef widen_halves
    for (; i + LANES <= n; i += LANES) widen_halves(tile + i, (const void *)(halves + i));
#endif
    for (; i < n; i++) tile[i] = qt_widen(halves[i], FLOAT16);
}

static void load_small_floats(float *tile, const void *data, qt_type t, i64 n) {
    i32 codes[TILE] ALIGNED;
    load_integers(codes, data, t, n);
    IF_TYPE(t, E8M0, EACH_VECTOR(n) EACH_LANE tile[i] = qt_widen(codes[i], T))
    WITH_SMALL_FLOAT(t, EACH_VECTOR(n) EACH_LANE tile[i] = qt_widen(codes[i], T))
}

const any_float *load_floats(float *tile, const void *data, qt_type t, i64 n, float pad) {
    if (t.kind < QT_FLOAT) {
        WIDEN_INTEGERS(tile)
    } else if (t.bits == 64) {
        EACH(n) tile[i] = (float)FROM(double);
    } else if (t.bits == 32) {
        if (n % LANES == 0) return data;
        memcpy(tile, data, n * sizeof(float));
    } else if (same_type(t, BFLOAT16)) {
        EACH(n) tile[i] = qt_widen(FROM(u16), BFLOAT16);
    } else if (same_type(t, FLOAT16)) {
        load_halves(tile, data, n);
    } else {
        load_small_floats(tile, data, t, n);
    }
    while (n % LANES) tile[n++] = pad;
    return tile;
}

const any_float *load_source(float *tile, const qt_op *op, const qt_call *call, i64 index, i64 n) {
    const any_float *x = load_floats(tile, address(call->data, op->source, index), op->source, n, NAN);
    float scale = (float)op->source_scale, offset = (float)op->source_offset;
    if (scale == 1 && offset == 0) return x;
    EACH_VECTOR(n) EACH_LANE tile[i] = qt_dequantize(x[i], scale, offset, 0);
    return tile;
}

void store_codes(void *out, i32 bits, const any_i32 *codes, i64 n) {
    if (bits == 4) {
        any_u16 pairs[TILE / 2] ALIGNED;
        pairs[(n - 1) / 2] = 0;
        store_codes(pairs, 8, codes, n);
        EACH((n + 1) / 2) TO(u8) = (pairs[i] & 0x0f) | (pairs[i] >> 4 & 0xf0);
    } else if (bits == 8) {
        EACH(n) TO(u8) = (uint8_t)codes[i];
    } else if (bits == 16) {
        EACH(n) TO(u16) = (uint16_t)codes[i];
    } else if (bits == 32) {
        EACH(n) TO(i32) = codes[i];
    } else {
        EACH(n) TO(i64) = codes[i];
    }
}

QT_INLINE u32 ordinary_code(float x, qt_type t) { return qt_narrow_magnitude(x, t) | qt_sign_code(x, t); }

void store_ordinary(void *out, qt_type t, const any_float *values, i64 n) {
    if (t.bits == 32) {
        EACH(n) TO(float) = values[i];
    } else if (same_type(t, BFLOAT16)) {
        EACH(n) TO(u16) = (uint16_t)ordinary_code(values[i], BFLOAT16);
    } else {
        i64 i = 0;
#ifdef narrow_halves
        for (; i + LANES <= n; i += LANES) narrow_halves((void *)&TO(u16), (const void *)(values + i));
#endif
        for (; i < n; i++) TO(u16) = (uint16_t)ordinary_code(values[i], FLOAT16);
    }
}

QT_INLINE i64 narrow(i32 *codes, qt_type t, const any_float *values, i64 n, i32 wrap) {
    i32 overflows[LANES] = {0};
    EACH_VECTOR(n) EACH_LANE {
        overflows[lane] += qt_float_overflows(values[i], t);
        codes[i] = (i32)qt_cast_float(values[i], t, wrap);
    }
    return sum_lanes(overflows);
}

i64 store_floats(void *out, qt_type t, const any_float *values, i64 n, bool wrap) {
    i32 codes[TILE] ALIGNED;
    i64 overflows;
    IF_WIDE_FLOAT(t, overflows = narrow(codes, T, values, n, wrap))
    WITH_SMALL_FLOAT(t, overflows = narrow(codes, T, values, n, wrap))
    store_codes(out, t.bits, codes, n);
    return overflows;
}
