/* Routines work through a chunk in strips of up to STRIP values, which fit the L1 cache. They load
 * a strip as 32-bit values, compute on those, and store them.
 *
 * Loads and stores touch exactly `n` values of the caller's buffers. Compute loops run over whole
 * vectors, so a load pads its strip with a value that leaves the tallies alone. */
#ifndef QT_STRIP_H
#define QT_STRIP_H

#include "core.h"
#include "vector.h"

#define STRIP 2048
#define ALIGNED __attribute__((aligned(64)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

QT_INLINE i32 sum_lanes(const i32 *lanes) {
    i32 sum = 0;
    ALL_LANES sum += lanes[i];
    return sum;
}
QT_INLINE i32 max_lanes(Ints vector) {
    i32 most = 0, lanes[LANES];
    *(Ints *)lanes = vector;
    ALL_LANES most = MAX(most, lanes[i]);
    return most;
}

/* As integers, these sort by magnitude, with NaN last. */
QT_INLINE i32 magnitude_bits(float x) { return (i32)(qt_bits(x) & 0x7fffffffu); }

/* A running maximum of those. */
QT_INLINE Ints keep_largest(Ints largest, Floats x) {
    return greater_ints(largest, (Ints)x & 0x7fffffff);
}

/* Any float of 8 bits or fewer, said so that the compiler drops the branches for other types. */
QT_INLINE qt_type small_float(qt_type t) {
    if (t.bits > 8) __builtin_unreachable();
    return FLOAT_TYPE(t.bits, t.exponent_bits & 7, t.specials, t.bias);
}

/* These compile a statement once for each common element, with T as a constant that folds. Other
 * small floats share one copy, in which T is a variable. An IF_ macro ends in `else`. */
#define IF_TYPE(t, known, ...) \
    if (qt_same_element(t, known)) { \
        const qt_type T = known; \
        __VA_ARGS__; \
    } else
#define IF_SMALL_FLOAT(t, ...) \
    IF_TYPE(t, E4M3, __VA_ARGS__) \
    IF_TYPE(t, E5M2, __VA_ARGS__) \
    IF_TYPE(t, E2M1, __VA_ARGS__)
#define WITH_SMALL_FLOAT(t, ...) \
    IF_SMALL_FLOAT(t, __VA_ARGS__) { \
        const qt_type T = small_float(t); \
        __VA_ARGS__; \
    }
#define IF_WIDE_FLOAT(t, ...) \
    IF_TYPE(t, FLOAT32, __VA_ARGS__) \
    IF_TYPE(t, FLOAT16, __VA_ARGS__) \
    IF_TYPE(t, BFLOAT16, __VA_ARGS__)
#define IF_INTEGER(t, ...) \
    IF_TYPE(t, INT(2), __VA_ARGS__) \
    IF_TYPE(t, UINT(2), __VA_ARGS__) \
    IF_TYPE(t, INT(4), __VA_ARGS__) \
    IF_TYPE(t, UINT(4), __VA_ARGS__) \
    IF_TYPE(t, INT(8), __VA_ARGS__) \
    IF_TYPE(t, UINT(8), __VA_ARGS__) \
    IF_TYPE(t, INT(16), __VA_ARGS__) \
    IF_TYPE(t, UINT(16), __VA_ARGS__) \
    IF_TYPE(t, INT(32), __VA_ARGS__)
#define IF_COMMON_TYPE(t, ...) \
    IF_WIDE_FLOAT(t, __VA_ARGS__) \
    IF_SMALL_FLOAT(t, __VA_ARGS__) \
    IF_INTEGER(t, __VA_ARGS__)
#define WITH_WIDE_FLOAT(t, NAME, ...) \
    if ((t).bits == 32) { \
        const qt_type NAME = FLOAT32; \
        __VA_ARGS__; \
    } else if (qt_same_element(t, FLOAT16)) { \
        const qt_type NAME = FLOAT16; \
        __VA_ARGS__; \
    } else { \
        const qt_type NAME = BFLOAT16; \
        __VA_ARGS__; \
    }
#define WITH_ROUNDING(rounding, ...) \
    if ((rounding) == QT_HALF_EVEN) { \
        const i32 ROUNDING = QT_HALF_EVEN; \
        __VA_ARGS__; \
    } else if ((rounding) == QT_HALF_AWAY) { \
        const i32 ROUNDING = QT_HALF_AWAY; \
        __VA_ARGS__; \
    } else { \
        const i32 ROUNDING = QT_TOWARD_ZERO; \
        __VA_ARGS__; \
    }

/* Loads return `strip`, or `data` itself where that already has the form. Padding is 0 or `pad`. */
const any_i32 *load_integers(i32 *strip, const void *data, qt_type t, i64 n);
const any_float *load_floats(float *strip, const void *data, qt_type t, i64 n, float pad);

/* Whole vectors of float32, float16 or bfloat16, for load_values. */
typedef struct {
    const void *data;
    qt_type type;
} Values;

/* The op's input from `index` on, padded with NaN. Codes are dequantized. It is
 * float32 if `widen`. */
Values load_source(float *strip, const qt_op *op, const qt_call *call, i64 index, i64 n,
                   bool widen);

/* Stores the low bits of each code. */
void store_codes(void *out, i32 bits, const any_i32 *codes, i64 n);

/* Stores any values as a float type of 32 bits or fewer. Returns how many were out of range. */
i64 store_floats(void *out, qt_type t, const any_float *values, i64 n, bool wrap, bool as_onnx);

#endif
