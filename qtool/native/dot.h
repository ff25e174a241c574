/* Each instruction set's exact way to multiply 8-bit values and add them to int32 lanes.
 *
 * `dot(sums, a, b)` adds STEP products to each lane: `a` holds one row's STEP values in every
 * lane, `b` a column's in each. The micro-kernel keeps ROWS x VECTORS of sums in registers.
 * Where the instruction takes bytes, A_SIGNED says which kind it wants for A; B is always signed.
 */
#ifndef QT_DOT_H
#define QT_DOT_H

#include "strip.h"

typedef Words Sums;

#if defined(__x86_64__)
#include <immintrin.h>
#if LANES == 16
typedef __m512i Operand;
#define X86(name) _mm512_##name
enum { ROWS = 8, VECTORS = 2 };
#elif LANES == 8
typedef __m256i Operand;
#define X86(name) _mm256_##name
enum { ROWS = 4, VECTORS = 2 };
#else
typedef __m128i Operand;
#define X86(name) _mm_##name
enum { ROWS = 4, VECTORS = 2 };
#endif
#define load_a(p) X86(set1_epi32)(*(const any_i32 *)(p))
#define load_b(p) ((Operand) * (const Sums *)(p))

#if defined(__AVX512VNNI__)
typedef int8_t Item;
enum { STEP = 4, A_SIGNED = 0 };
#define dot(sums, a, b) (Sums) _mm512_dpbusd_epi32((Operand)(sums), a, b)
#else
/* pmaddubsw would take bytes, but saturates at 255 * 127 * 2. Widened values are exact. */
typedef int16_t Item;
enum { STEP = 2, A_SIGNED = 1 };
#define dot(sums, a, b) ((sums) + (Sums)X86(madd_epi16)(a, b))
#endif

#elif defined(__aarch64__)
#include <arm_neon.h>
typedef int8_t Item;
#if defined(__ARM_FEATURE_DOTPROD)
typedef int8x16_t Operand;
enum { STEP = 4, A_SIGNED = 1, ROWS = 4, VECTORS = 4 };
#define load_a(p) vreinterpretq_s8_s32(vdupq_n_s32(*(const any_i32 *)(p)))
#define load_b(p) vld1q_s8(p)
#define dot(sums, a, b) (Sums) vdotq_s32((int32x4_t)(sums), a, b)
#else
typedef int8x8_t Operand;
enum { STEP = 2, A_SIGNED = 1, ROWS = 4, VECTORS = 4 };
#define load_a(p) vreinterpret_s8_s16(vdup_n_s16(*(const any_i16 *)(p)))
#define load_b(p) vld1_s8(p)
#define dot(sums, a, b) (Sums) vpadalq_s16((int32x4_t)(sums), vmull_s8(a, b))
#endif

#else
typedef i32 Item;
typedef Sums Operand;
enum { STEP = 1, A_SIGNED = 1, ROWS = 4, VECTORS = 2 };
#define load_a(p) ((Sums){0} + (u32) * (p))
#define load_b(p) (*(const Sums *)(p))
#define dot(sums, a, b) ((sums) + (a) * (b))
#endif

#endif
