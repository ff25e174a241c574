/* Vectors of LANES values. A lane is one value's place in a vector register.
 *
 * This file spells out what compilers do not find by themselves: widening loads, narrowing stores
 * and shuffles. Arithmetic is written for one value, and EACH_LANE makes it a vector operation. */
#ifndef QT_VECTOR_H
#define QT_VECTOR_H

#include <stdbool.h>
#include <string.h>

#include "arithmetic.h"

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

/* The caller's buffers lie at any address. */
#define ANYWHERE __attribute__((aligned(1), may_alias))
typedef int8_t any_i8;
typedef uint8_t any_u8;
typedef int16_t ANYWHERE any_i16;
typedef uint16_t ANYWHERE any_u16;
typedef i32 ANYWHERE any_i32;
typedef u32 ANYWHERE any_u32;
typedef i64 ANYWHERE any_i64;
typedef u64 ANYWHERE any_u64;
typedef float ANYWHERE any_float;
typedef double ANYWHERE any_double;

#define VECTOR(type) __attribute__((vector_size(LANES * sizeof(type)))) ANYWHERE
typedef int16_t Shorts VECTOR(int16_t);
typedef i32 Ints VECTOR(i32);
typedef u32 Words VECTOR(u32);
typedef float Floats VECTOR(float);
typedef u64 Pairs VECTOR(u32);

/* EACH(n) counts `i` up to n, in a loop that the compiler vectorises as it likes.
 * EACH_VECTOR(n) steps `at` through n values, a vector at a time. Inside it, EACH_LANE counts
 * `lane` from 0 and `i` from `at`, and compiles to straight vector code. The outer loop is then
 * free to prefetch, and to keep its state in arrays of LANES, which become registers. LANES_OF
 * declares such an array, filled from a vector, and ALL_LANES counts `i` through one. */
#ifdef __clang__
/* Left alone, Clang unrolls a short loop first, and then cannot vectorise it. With a count, it
 * unrolls afterwards, which also turns a loop of one vector into straight code. */
#define VECTORISED _Pragma("clang loop vectorize(assume_safety) unroll_count(2)")
#define LANEWISE VECTORISED _Pragma("clang loop vectorize_width(LANES) interleave_count(1)")
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define VECTORISED _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#define LANEWISE VECTORISED
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define ROLLED _Pragma("GCC unroll 1")
#define EACH(n) VECTORISED for (i64 i = 0, each_stop = (n); i < each_stop; i++)
#define ALL_LANES LANEWISE for (i64 i = 0; i < LANES; i++)
#define EACH_VECTOR(n) for (i64 at = 0; at < (n); at += LANES)
#define EACH_LANE LANEWISE for (i64 lane = 0, i = at; lane < LANES; lane++, i++)
#define EACH_PADDED(n) EACH_VECTOR(n) EACH_LANE /* n values, and the rest of their last vector */
#define LANES_OF(name, vector) \
    float name[LANES] __attribute__((aligned(sizeof(Floats)))); \
    *(Floats *)name = vector

/* The elements that get loops of their own. */
#define FLOAT_TYPE(width, exponent, codes, excess) \
    ((qt_type){.kind = QT_FLOAT, \
               .bits = width, \
               .exponent_bits = exponent, \
               .specials = codes, \
               .bias = excess})
#define PLAIN_TYPE(sort, width) ((qt_type){.kind = sort, .bits = width, .specials = QT_FINITE})
#define FLOAT32 FLOAT_TYPE(32, 8, QT_IEEE, 127)
#define FLOAT16 FLOAT_TYPE(16, 5, QT_IEEE, 15)
#define BFLOAT16 FLOAT_TYPE(16, 8, QT_IEEE, 127)
#define E5M2 FLOAT_TYPE(8, 5, QT_IEEE, 15)
#define E4M3 FLOAT_TYPE(8, 4, QT_NAN_ONLY, 7)
#define E2M1 FLOAT_TYPE(4, 2, QT_FINITE, 1)
#define BOOL PLAIN_TYPE(QT_BOOL, 8)
#define E8M0 PLAIN_TYPE(QT_EXPONENT, 8)
#define INT(bits) PLAIN_TYPE(QT_INT, bits)
#define UINT(bits) PLAIN_TYPE(QT_UINT, bits)

/* ---- Each instruction set's primitives ----
 * `sign` is i or u. HALVES is defined where an instruction converts float16. */

#if LANES == 16
#include <immintrin.h>
#define HALVES
#define widen_8(sign, p) (Ints) _mm512_cvtep##sign##8_epi32(_mm_loadu_si128(p))
#define widen_16(sign, p) (Ints) _mm512_cvtep##sign##16_epi32(_mm256_loadu_si256(p))
#define narrow_16(v) (Shorts) _mm512_cvtepi32_epi16((__m512i)(v))
#define bytes_to_shorts(p) (Shorts) _mm256_cvtepi8_epi16(_mm_loadu_si128(p))
#define from_halves(v) _mm512_cvtph_ps((__m256i)(v))
#define to_halves(v) (Shorts) _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)
#define look_up(table, v) _mm512_permutexvar_ps((__m512i)(v), table)
#define nibble_words(p) \
    (Words) _mm512_mask_set1_epi32(_mm512_set1_epi32(((const any_i32 *)(p))[0]), 0xff00, \
                                   ((const any_i32 *)(p))[1])
#define multiply_even(a, b) (Pairs) _mm512_mul_epi32((__m512i)(a), (__m512i)(b))
#define greater(a, b) _mm512_max_ps(a, b)
#define lesser(a, b) _mm512_min_ps(a, b)
#define greater_ints(a, b) (Ints) _mm512_max_epi32((__m512i)(a), (__m512i)(b))
#define EVERY_OTHER(n) \
    n, n + 2, n + 4, n + 6, n + 8, n + 10, n + 12, n + 14, n + 16, n + 18, n + 20, n + 22, n + 24, \
        n + 26, n + 28, n + 30

#elif LANES == 8
#include <immintrin.h>
#define HALVES
#define widen_8(sign, p) (Ints) _mm256_cvtep##sign##8_epi32(_mm_loadu_si64(p))
#define widen_16(sign, p) (Ints) _mm256_cvtep##sign##16_epi32(_mm_loadu_si128(p))
#define narrow_16(v) \
    (Shorts) _mm_packus_epi32(_mm256_castsi256_si128((__m256i)(v)), \
                              _mm256_extracti128_si256((__m256i)(v), 1))
#define bytes_to_shorts(p) (Shorts) _mm_cvtepi8_epi16(_mm_loadu_si64(p))
#define from_halves(v) _mm256_cvtph_ps((__m128i)(v))
#define to_halves(v) (Shorts) _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)
#define look_up(table, v) _mm256_permutevar8x32_ps(table, (__m256i)(v))
#define nibble_words(p) ((Words){0} + *(const any_u32 *)(p))
#define multiply_even(a, b) (Pairs) _mm256_mul_epi32((__m256i)(a), (__m256i)(b))
#define greater(a, b) _mm256_max_ps(a, b)
#define lesser(a, b) _mm256_min_ps(a, b)
#define greater_ints(a, b) (Ints) _mm256_max_epi32((__m256i)(a), (__m256i)(b))
#define EVERY_OTHER(n) n, n + 2, n + 4, n + 6, n + 8, n + 10, n + 12, n + 14

#else
#if defined(__aarch64__)
#include <arm_neon.h>
#define HALVES
#define four_bytes(p) vdup_n_u32(*(const any_u32 *)(p))
#define shorts_i(p) vget_low_s16(vmovl_s8((int8x8_t)four_bytes(p)))
#define shorts_u(p) (int16x4_t) vget_low_u16(vmovl_u8((uint8x8_t)four_bytes(p)))
#define ints_i(v) vmovl_s16((int16x4_t)(v))
#define ints_u(v) vmovl_u16((uint16x4_t)(v))
#define greater_ints(a, b) (Ints) vmaxq_s32((int32x4_t)(a), (int32x4_t)(b))
#define widen_8(sign, p) (Ints) vmovl_s16(shorts_##sign(p))
#define widen_16(sign, p) (Ints) ints_##sign(*(const Shorts *)(p))
#define bytes_to_shorts(p) (Shorts) shorts_i(p)
#define from_halves(v) (Floats) vcvt_f32_f16((float16x4_t)(v))
#define to_halves(v) (Shorts) vcvt_f16_f32((float32x4_t)(v))
#else
#define four(type, p) \
    (Ints) { ((type *)(p))[0], ((type *)(p))[1], ((type *)(p))[2], ((type *)(p))[3] }
#define greater_ints(a, b) (Ints) choose_lanes((a) > (b), (Floats)(a), (Floats)(b))
#define widen_8(sign, p) four(const any_##sign##8, p)
#define widen_16(sign, p) four(const any_##sign##16, p)
#endif
#define narrow_16(v) __builtin_convertvector(v, Shorts)
#define nibble_words(p) ((Words){0} + *(const any_u16 *)(p))
QT_INLINE Floats choose_lanes(Ints mask, Floats a, Floats b) {
    return (Floats)((mask & (Ints)a) | (~mask & (Ints)b));
}
QT_INLINE Floats greater(Floats a, Floats b) { return choose_lanes(a > b, a, b); }
QT_INLINE Floats lesser(Floats a, Floats b) { return choose_lanes(a < b, a, b); }
#define EVERY_OTHER(n) n, n + 2, n + 4, n + 6
#endif

/* The greater of each pair of neighbours: those of `a`, then those of `b`. Like qt_max and qt_min,
 * `greater` and `lesser` pass over a NaN in their first argument. */
QT_INLINE Floats greater_of_pairs(Floats a, Floats b) {
#ifdef __clang__
    return greater(__builtin_shufflevector(a, b, EVERY_OTHER(0)),
                   __builtin_shufflevector(a, b, EVERY_OTHER(1)));
#else
    return greater(__builtin_shuffle(a, b, (Ints){EVERY_OTHER(0)}),
                   __builtin_shuffle(a, b, (Ints){EVERY_OTHER(1)}));
#endif
}

/* `(a * b + c) >> 31`, formed in 64 bits; `c` is not negative. */
QT_INLINE Ints multiply_high(Ints a, Ints b, Ints c) {
#ifdef multiply_even
    Pairs even = multiply_even(a, b) + ((Pairs)c & 0xffffffff);
    Pairs odd = multiply_even((Pairs)a >> 32, (Pairs)b >> 32) + ((Pairs)c >> 32);
    return (Ints)((even >> 31 & 0xffffffff) | (odd << 1 & ~(u64)0xffffffff));
#else
    Ints high;
    ALL_LANES high[i] = (i32)(((i64)a[i] * b[i] + c[i]) >> 31);
    return high;
#endif
}

/* Copies 64 bytes to an address that is a multiple of 64: past the cache, where that is possible.
 */
QT_INLINE void stream_line(char *to, const char *from) {
#if LANES == 16
    _mm512_stream_ps((float *)to, *(const Floats *)from);
#elif LANES == 8
    _mm256_stream_ps((float *)to, *(const Floats *)from);
    _mm256_stream_ps((float *)to + LANES, ((const Floats *)from)[1]);
#else
    memcpy(to, from, 64);
#endif
}

/* ---- Loads and stores for each type of 32 bits or fewer; `t` should be a constant. ---- */

/* Where value `index` lies; for a packed type, it is the first of its byte. */
QT_INLINE void *address(const void *data, qt_type t, i64 index) {
    i64 bytes = t.bits == 2 ? index >> 2 : t.bits == 4 ? index >> 1 : index * (t.bits >> 3);
    return (char *)data + bytes;
}

/* The stored bits, sign-extended for a signed integer. A bool is 0 or 1. */
QT_INLINE Ints load_codes(const void *data, qt_type t, i64 at) {
    const void *p = address(data, t, at);
    bool is_signed = t.kind == QT_INT;
    if (t.kind == QT_BOOL) return -(widen_8(u, p) != 0);
    if (t.bits == 8) return is_signed ? widen_8(i, p) : widen_8(u, p);
    if (t.bits == 16) return is_signed ? widen_16(i, p) : widen_16(u, p);
    if (t.bits == 32) return *(const Ints *)p;
    /* Each lane gets the word that holds its code, and shifts that code to the top. */
    Words twice_lane = {EVERY_OTHER(0)}, on_top;
    if (t.bits == 4) {
        on_top = nibble_words(p) << (28 - 2 * twice_lane % 32);
    } else {
        u32 word = LANES == 16  ? *(const any_u32 *)p
                   : LANES == 8 ? *(const any_u16 *)p
                                : *(const any_u8 *)p;
        on_top = ((Words){0} + word) << (30 - twice_lane);
    }
    return is_signed ? (Ints)on_top >> (32 - t.bits) : (Ints)(on_top >> (32 - t.bits));
}

/* The values, exactly; int32 rounds to nearest even. */
QT_INLINE Floats load_values(const void *data, qt_type t, i64 at) {
    const void *p = address(data, t, at);
    if (!qt_is_float(t)) return __builtin_convertvector(load_codes(data, t, at), Floats);
    if (t.exponent_bits == 8) return (Floats)((Words)load_codes(data, t, at) << (32 - t.bits));
#ifdef HALVES
    /* A float8 is a float16 with fewer digits. That of e4m3 is 2^8 too small, and lacks its NaN. */
    if (qt_same_element(t, FLOAT16)) return from_halves(*(const Shorts *)p);
    if (qt_same_element(t, E5M2)) return from_halves(bytes_to_shorts(p) * 256);
    if (qt_same_element(t, E4M3)) {
        Shorts half = bytes_to_shorts(p) * 128;
        return from_halves((half & ~0x4000) | ((half & 0x3f80) == 0x3f80)) * 256;
    }
#endif
#ifdef look_up
    if (qt_same_element(t, E2M1)) {
        Words codes = (Words)load_codes(p, t, 0);
        Floats magnitudes = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
        return (Floats)((Words)look_up(magnitudes, codes & 7) | codes >> 3 << 31);
    }
#endif
    LANES_OF(lanes, (Floats)load_codes(p, t, 0));
    ALL_LANES lanes[i] = qt_widen(qt_bits(lanes[i]), t);
    return *(Floats *)lanes;
}

/* The codes of a float type of 16 bits, each in a whole lane. */
QT_INLINE Words narrow_lanes(Floats values, qt_type t) {
#ifdef HALVES
    if (qt_same_element(t, FLOAT16))
        return (Words)widen_16(u, (void *)(Shorts[]){to_halves(values)});
#endif
    LANES_OF(x, values);
    u32 codes[LANES];
    ALL_LANES codes[i] = qt_narrow(x[i], t);
    return *(Words *)codes;
}

QT_INLINE Shorts narrow_values(Floats values, qt_type t) {
#ifdef HALVES
    if (qt_same_element(t, FLOAT16)) return to_halves(values);
#endif
    Words codes = narrow_lanes(values, t);
    return narrow_16(codes);
}

/* Rounds values to a float type of 16 or 32 bits. NaN and values beyond its limits give any code.
 */
QT_INLINE void store_values(void *out, qt_type t, i64 at, Floats values) {
    void *p = address(out, t, at);
    if (t.bits == 32) *(Floats *)p = values;
    else *(Shorts *)p = narrow_values(values, t);
}

#endif
