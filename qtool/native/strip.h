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
#define STREAMED 128 /* values in one piece of an output that goes past the cache */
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

/* Where a strip goes. */
typedef struct {
    void *data;
    bool past_cache;
} Out;

QT_INLINE Out output(const qt_op *op, const qt_call *call, i64 index, i64 n) {
    void *data = address(call->out, op->target, index);
    bool large = LANES >= 8 && call->count >= qt_streamed_from && op->target.bits <= 32;
    return (Out){data, large && (uintptr_t)data % 16 == 0 && n % STREAMED == 0};
}
QT_INLINE Out cached(void *data) { return (Out){data, false}; }

/* The memory that later strips will need. A compute loop asks for it as it goes, so that memory and
 * arithmetic overlap. A prefetch is a hint: it reads nothing, and cannot fault.
 *
 * A core reads several pages at once faster than one after another. So in the wider of the two
 * arrays, each of FRONTS strips in a row fetches one part of all the next FRONTS, side by side. */
#define FRONTS 4
#define LEAD (FRONTS * STRIP)
#define TURN 16 /* values in one fetch from the wider array: a cache line of float32 */

typedef struct {
    uintptr_t next;
    i64 step; /* the bytes of TURN values */
} Cursor;
typedef struct {
    Cursor wider, narrower;
} Ahead;
#define NOTHING_AHEAD ((Ahead){0})

QT_INLINE Cursor cursor(const void *array, i64 bits, i64 index) {
    return (Cursor){(uintptr_t)array + (index * bits >> 3), bits * TURN / 8};
}

/* The input is fetched another `further` values ahead. */
QT_INLINE Ahead look_ahead(const qt_op *op, const qt_call *call, i64 index, i64 further) {
    i64 from = op->source.bits, to = output(op, call, index, 0).past_cache ? 0 : op->target.bits;
    i64 whole = index + LEAD, part = whole - index % LEAD + index % LEAD / FRONTS;
    const void *data = call->data, *out = to ? call->out : data;
    if (to > from) return (Ahead){cursor(out, to, part), cursor(data, from, whole + further)};
    return (Ahead){cursor(data, from, part + further), cursor(out, to, whole)};
}

/* Into L2, since L1 has too few misses in flight. */
#define FETCH(address) __builtin_prefetch((void *)(address), 0, 2)

/* A loop calls this with each vector. Two fetches cover a narrower array of up to 16 bits. */
QT_INLINE void prefetch(Ahead *ahead, u64 at) {
    if (at % (FRONTS * TURN)) return;
    Cursor *wider = &ahead->wider, *narrower = &ahead->narrower;
    UNROLLED for (i64 k = 0; k < FRONTS; k++) FETCH(wider->next + k * wider->step * (STRIP / TURN));
    wider->next += wider->step;
    UNROLLED for (i64 k = 0; k < 2; k++) FETCH(narrower->next += narrower->step * (FRONTS / 2));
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
void store_codes(Out out, i32 bits, const any_i32 *codes, i64 n);

/* Stores any values as a float type of 32 bits or fewer. Returns how many were out of range. */
i64 store_floats(Out out, qt_type t, const any_float *values, i64 n, bool wrap, bool as_onnx);

#endif
