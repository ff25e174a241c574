/* What the other ggml_*.h files compute with: a vector that has one block in each lane.
 * Blocks never meet, so each lane keeps the order of operations of a scalar program. In OpenCL a
 * work-item is one lane, and cl/ggml_lanes.cl defines the same names. */
#include "strip.h"

typedef float Reals __attribute__((vector_size(4 * LANES)));
typedef i32 Codes __attribute__((vector_size(4 * LANES)));
typedef u32 Bits __attribute__((vector_size(4 * LANES)));
typedef Codes Mask; /* the result of a comparison */

#define TABLE const
#define IN_ORDER(i, n) for (i32 i = 0; i < (n); i++) /* a loop that adds floats up */
#define EACH_VALUE(i, n) _Pragma("GCC unroll 4") for (i32 i = 0; i < (n); i++)
#define EACH_OF_FEW(i, n) UNROLLED for (i32 i = 0; i < (n); i++) /* `n` is a small constant */
#define divide(a, b) ((a) / (b))
#define bits_of(x) ((Bits)(x))
#define with_bits(x) ((Reals)(x))
#define to_reals(x) __builtin_convertvector(x, Reals)
#define to_codes(x) __builtin_convertvector(x, Codes) /* toward zero */

QT_INLINE Reals splat(float x) { return x - (Reals){0}; }

/* The bits of `a` where `mask` has ones, and elsewhere those of `b`. */
QT_INLINE Codes choose_codes(Mask mask, Codes a, Codes b) {
#if LANES == 16
    return (Codes)_mm512_ternarylogic_epi32((__m512i)mask, (__m512i)a, (__m512i)b, 0xca);
#else
    return (mask & a) | (~mask & b);
#endif
}
QT_INLINE Reals choose(Mask mask, Reals a, Reals b) {
    return (Reals)choose_codes(mask, (Codes)a, (Codes)b);
}

#define with_bits_of(mask, a, b) choose_codes((Mask){0} + (mask), a, b) /* `mask` is one number */

/* `like`, with the mantissa of `x`. */
QT_INLINE Reals with_mantissa(Reals x, float like) {
    return choose((Mask){0} + 0x7fffff, x, splat(like));
}

QT_INLINE bool any_lane(Mask mask) {
#if LANES == 16
    return _mm512_movepi32_mask((__m512i)mask);
#elif LANES == 8
    return _mm256_movemask_ps((Reals)mask);
#else
    return max_lanes(mask & 1);
#endif
}

QT_INLINE Reals root(Reals x) {
    LANES_OF(lanes, x);
    ALL_LANES lanes[i] = sqrtf(lanes[i]);
    return *(Floats *)lanes;
}

/* Rounds to float16, where overflow gives infinity. */
QT_INLINE Bits to_half(Reals x) {
    LANES_OF(lanes, x);
    u32 codes[LANES];
    ALL_LANES {
        i32 overflowed;
        codes[i] = qt_cast_float(lanes[i], FLOAT16, 1, 0, &overflowed);
    }
    return *(Words *)codes;
}

QT_INLINE Reals from_half(Bits codes) {
    LANES_OF(lanes, (Floats)codes);
    ALL_LANES lanes[i] = qt_widen(qt_bits(lanes[i]), FLOAT16);
    return *(Floats *)lanes;
}

QT_INLINE Codes lesser_codes(Codes a, Codes b) {
#if LANES == 16
    return (Codes)_mm512_min_epi32((__m512i)a, (__m512i)b);
#elif LANES == 8
    return (Codes)_mm256_min_epi32((__m256i)a, (__m256i)b);
#else
    return choose_codes(a < b, a, b);
#endif
}

QT_INLINE Bits gather(const u32 *table, Codes index) {
    Bits found = {0};
    UNROLLED for (i32 i = 0; i < LANES; i++) found[i] = table[index[i]];
    return found;
}

/* Items of a table of 16. */
QT_INLINE Reals item(const float *table, Codes index) {
#if LANES == 16
    return look_up(*(const Floats *)table, index);
#elif LANES == 8
    const Floats *halves = (const Floats *)table;
    return _mm256_blendv_ps(look_up(halves[0], index), look_up(halves[1], index),
                            (Reals)((Bits)index << 28));
#else
    return (Reals){table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
#endif
}
