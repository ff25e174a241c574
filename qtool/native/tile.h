/* Tiles: kernels load up to TILE values as 32-bit lanes, compute on those, and store them.
 *
 * Loads and stores touch exactly `n` values of the caller's buffers. Compute loops run over whole
 * vectors, so a load pads its tile with a value that leaves the tallies alone. */
#ifndef QT_TILE_H
#define QT_TILE_H

#include <stdbool.h>
#include <string.h>

#include "core.h"

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#define TILE 1024
#define ALIGNED __attribute__((aligned(64)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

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

/* EACH_LANE compiles to one vector operation per scalar one. That leaves the loop around it free
 * to prefetch, and to keep sums in arrays of LANES, which live in registers. */
#ifdef __clang__
#define VECTORISED _Pragma("clang loop vectorize(assume_safety) unroll(disable)")
#else
#define VECTORISED _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#endif
#define EACH_VECTOR(n) for (i64 at = 0; at < (n); at += LANES)
#define EACH_LANE VECTORISED for (i64 lane = 0, i = at; lane < LANES; lane++, i++)

QT_INLINE i32 sum_lanes(const i32 *lanes) {
    i32 sum = 0;
    VECTORISED for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}
QT_INLINE i32 max_lanes(const i32 *lanes) {
    i32 most = 0;
    VECTORISED for (int lane = 0; lane < LANES; lane++) most = MAX(most, lanes[lane]);
    return most;
}

/* As integers, these sort by magnitude, with NaN last. */
QT_INLINE i32 magnitude_bits(float x) { return (i32)(qt_bits(x) & 0x7fffffffu); }

/* Where value `index` lies; it is even for a four-bit type. */
QT_INLINE void *address(const void *data, qt_type t, i64 index) {
    return (char *)data + (index * t.bits >> 3);
}

/* The memory that later tiles will need. A compute loop asks for it as it goes, so that memory and
 * arithmetic overlap. A prefetch is a hint: it reads nothing, and cannot fault. */
typedef struct { uintptr_t data, out; i64 data_step, out_step; } Ahead;

QT_INLINE Ahead look_ahead(const qt_op *op, const qt_call *call, i64 index, i64 data_lead) {
    i64 from = op->source.bits, to = op->target.bits;
    return (Ahead){(uintptr_t)call->data + ((index + data_lead) * from >> 3),
                   (uintptr_t)call->out + ((index + TILE) * to >> 3), from * LANES / 8, to * LANES / 8};
}
QT_INLINE void prefetch(Ahead *ahead) {
    __builtin_prefetch((void *)ahead->data, 0, 2);
    __builtin_prefetch((void *)ahead->out, 0, 2);
    ahead->data += ahead->data_step;
    ahead->out += ahead->out_step;
}

#define FLOAT32 ((qt_type){QT_FLOAT, 32, 8, QT_IEEE})
#define FLOAT16 ((qt_type){QT_FLOAT, 16, 5, QT_IEEE})
#define BFLOAT16 ((qt_type){QT_FLOAT, 16, 8, QT_IEEE})
#define E5M2 ((qt_type){QT_FLOAT, 8, 5, QT_IEEE})
#define E4M3 ((qt_type){QT_FLOAT, 8, 4, QT_NAN_ONLY})
#define E2M1 ((qt_type){QT_FLOAT, 4, 2, QT_FINITE})
#define E8M0 ((qt_type){QT_EXPONENT, 8, 0, QT_FINITE})
#define INT32 ((qt_type){QT_INT, 32, 0, QT_FINITE})

QT_INLINE bool same_type(qt_type a, qt_type b) {
    return a.kind == b.kind && a.bits == b.bits && a.exponent_bits == b.exponent_bits &&
           a.specials == b.specials;
}

/* These run a statement with T as a constant, so that it folds. A type that they do not list works
 * too, with T as a variable. */
#define IF_TYPE(t, known, ...) if (same_type(t, known)) { const qt_type T = known; __VA_ARGS__; } else
#define WITH_SMALL_FLOAT(t, ...)                                                                   \
    IF_TYPE(t, E4M3, __VA_ARGS__) IF_TYPE(t, E5M2, __VA_ARGS__) IF_TYPE(t, E2M1, __VA_ARGS__)      \
    { const qt_type T = t; __VA_ARGS__; }
#define IF_WIDE_FLOAT(t, ...)                                                                      \
    IF_TYPE(t, FLOAT32, __VA_ARGS__) IF_TYPE(t, FLOAT16, __VA_ARGS__) IF_TYPE(t, BFLOAT16, __VA_ARGS__)
#define WITH_ROUNDING(rounding, ...)                                                               \
    if ((rounding) == QT_HALF_EVEN) { const i32 ROUNDING = QT_HALF_EVEN; __VA_ARGS__; }            \
    else if ((rounding) == QT_HALF_AWAY) { const i32 ROUNDING = QT_HALF_AWAY; __VA_ARGS__; }       \
    else { const i32 ROUNDING = QT_TOWARD_ZERO; __VA_ARGS__; }

/* Loads return `tile`, or `data` itself where that already has the form. Padding is 0 or `pad`. */
const any_i32 *load_integers(i32 *tile, const void *data, qt_type t, i64 n);
const any_float *load_floats(float *tile, const void *data, qt_type t, i64 n, float pad);

/* The op's input from `index` on, as float32 padded with NaN. Codes are dequantized. */
const any_float *load_source(float *tile, const qt_op *op, const qt_call *call, i64 index, i64 n);

/* Stores the low bits of each code. */
void store_codes(void *out, i32 bits, const any_i32 *codes, i64 n);

/* Stores values as a float type of 16 or 32 bits, given that none is NaN or beyond its limits. */
void store_ordinary(void *out, qt_type t, const any_float *values, i64 n);

/* Stores any values as a float type of 32 bits or fewer. Returns how many overflowed. */
i64 store_floats(void *out, qt_type t, const any_float *values, i64 n, bool wrap);

#endif
