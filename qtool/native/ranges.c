/* The least and greatest value of each block. */
#include "calibrate.h"

/* With `magnitude`, only the greatest |x| is wanted: it goes into `high`, and `low` stays 0. */
typedef struct {
    Floats low, high;
} Extremes;

QT_INLINE Extremes include(Extremes e, Floats values, bool magnitude) {
    if (magnitude) return (Extremes){e.low, greater((Floats)((Ints)values & 0x7fffffff), e.high)};
    return (Extremes){lesser(values, e.low), greater(values, e.high)};
}

/* The extremes in each lane of at least LANES values. The last vector may overlap. */
QT_INLINE Extremes lane_extremes(const void *x, qt_type t, i64 length, bool magnitude) {
    Extremes e = {{0}, {0}}, other = e; /* two, so that neither waits for its last result */
    i64 at = 0;
    for (; at + 2 * LANES <= length; at += 2 * LANES) {
        e = include(e, load_values(x, t, at), magnitude);
        other = include(other, load_values(x, t, at + LANES), magnitude);
    }
    for (; at < length; at += LANES)
        e = include(e, load_values(x, t, MIN(at, length - LANES)), magnitude);
    return (Extremes){lesser(e.low, other.low), greater(e.high, other.high)};
}

/* Lane b gets the greatest of `vectors[b]`, for each b below `count`, which is a constant. */
QT_INLINE Floats greatest_of_each(Floats *vectors, int count) {
    UNROLLED for (int n = LANES / 2; n; n /= 2, count = (count + 1) / 2) {
        UNROLLED for (int b = 0; b < (count + 1) / 2; b++) {
            vectors[b] = greater_of_pairs(vectors[2 * b], vectors[MIN(2 * b + 1, count - 1)]);
        }
    }
    return vectors[0];
}

QT_INLINE void widen_range(any_float *low, any_float *high, float least, float greatest) {
    *low = qt_min(least, *low);
    *high = qt_max(greatest, *high);
}

/* Widens LANES ranges, or the first `count`, each by its own lane. */
QT_INLINE void widen_ranges(any_float *low, any_float *high, Extremes e, i64 count) {
    if (count >= LANES) {
        *(Floats *)low = lesser(e.low, *(Floats *)low);
        *(Floats *)high = greater(e.high, *(Floats *)high);
    } else {
        for (i64 b = 0; b < count; b++) widen_range(low + b, high + b, e.low[b], e.high[b]);
    }
}

/* Widens the ranges of `count` blocks, at most LANES, each by its own `width` values. */
QT_INLINE void widen_several(any_float *low, any_float *high, const void *x, qt_type t, int count,
                             i64 width, bool magnitude) {
    Floats highs[LANES], depths[LANES];
#define BLOCK(b) \
    { \
        Extremes e = lane_extremes(address(x, t, b * width), t, width, magnitude); \
        highs[b] = e.high, depths[b] = -e.low; \
    }
    if (__builtin_constant_p(width)) {
        UNROLLED for (int b = 0; b < count; b++) BLOCK(b)
    } else {
        ROLLED for (int b = 0; b < count; b++) BLOCK(b)
    }
    Extremes e = {magnitude ? (Floats){0} : -greatest_of_each(depths, count),
                  greatest_of_each(highs, count)};
    widen_ranges(low, high, e, count);
}

QT_INLINE void widen_blocks(any_float *low, any_float *high, const void *x, qt_type t, i64 count,
                            i64 width, bool magnitude) {
    i64 b = 0;
#define SEVERAL(size, width) \
    for (; b + size <= count; b += size) \
    widen_several(low + b, high + b, address(x, t, b * width), t, size, width, magnitude)
    if (width == 16) SEVERAL(LANES, 16);
    if (width == 32) SEVERAL(LANES, 32);
    SEVERAL(LANES, width);
    SEVERAL(1, width);
}

/* Blocks that are shorter than a vector go value by value. */
QT_INLINE void widen_short_blocks(any_float *low, any_float *high, const void *x, qt_type t,
                                  i64 count, i64 width) {
    for (i64 b = 0; b < count; b++) {
        for (i64 i = b * width; i < (b + 1) * width; i++) {
            float value =
                t.bits == 32 ? ((const any_float *)x)[i] : qt_widen(((const any_u16 *)x)[i], t);
            widen_range(low + b, high + b, value, value);
        }
    }
}

static void widen_any_blocks(any_float *low, any_float *high, Values x, i64 from, i64 count,
                             i64 width, bool magnitude) {
    const void *data = address(x.data, x.type, from);
    if (width < LANES) {
        WITH_WIDE_FLOAT(x.type, X, widen_short_blocks(low, high, data, X, count, width))
        return;
    }
    WITH_WIDE_FLOAT(x.type, X,
                    magnitude ? widen_blocks(low, high, data, X, count, width, true)
                              : widen_blocks(low, high, data, X, count, width, false))
}

/* Blocks of one column. */
static void widen_columns(any_float *low, any_float *high, Values x, i64 from, i64 count) {
    i64 whole = count - count % LANES;
    WITH_WIDE_FLOAT(
        x.type, X,
        EACH_VECTOR(whole) {
            Floats values = load_values(x.data, X, from + at);
            widen_ranges(low + at, high + at, (Extremes){values, values}, LANES);
        })
    widen_any_blocks(low + whole, high + whole, x, from + whole, count - whole, 1, false);
}

static void widen_by_strip(any_float *lows, any_float *highs, Values x, const Walk *w,
                           bool magnitude) {
    i64 width = w->block[2], from = 0;
    for (const Piece *piece = w->pieces; piece < w->pieces + w->piece_count;
         from += piece++->length) {
        any_float *low = lows + piece->block, *high = highs + piece->block;
        if (width == 1) {
            widen_columns(low, high, x, from, piece->length);
            continue;
        }
        i64 head = piece->phase ? MIN(width - piece->phase, piece->length) : 0, first = head > 0;
        i64 whole = (piece->length - head) / width, tail = (piece->length - head) % width;
        if (head) widen_any_blocks(low, high, x, from, 1, head, magnitude);
        if (whole)
            widen_any_blocks(low + first, high + first, x, from + head, whole, width, magnitude);
        first += whole;
        if (tail)
            widen_any_blocks(low + first, high + first, x, from + piece->length - tail, 1, tail,
                             magnitude);
    }
}

void find_ranges(any_float *low, any_float *high, const qt_op *op, const qt_call *call, Walk *walk,
                 bool magnitude) {
    float strip[STRIP] ALIGNED;
    memset(low, 0, walk->window * sizeof(float));
    memset(high, 0, walk->window * sizeof(float));
    if (!walk->periodic || walk->window == 1) {
        while (walk_next(walk))
            widen_by_strip(low, high, load_source(strip, op, call, walk->index, walk->n, false),
                           walk, magnitude);
        return;
    }
    /* Short rows would make short loops. But the strips are all alike, so merge them first. */
    float lows[STRIP] ALIGNED = {0}, highs[STRIP] ALIGNED = {0};
    while (walk_next(walk)) {
        widen_columns(lows, highs, load_source(strip, op, call, walk->index, walk->n, false), 0,
                      walk->n);
        if (walk->stop - walk->index >= 2 * walk->strip) continue;
        widen_by_strip(low, high, (Values){lows, FLOAT32}, walk, magnitude);
        widen_by_strip(low, high, (Values){highs, FLOAT32}, walk, magnitude);
    }
}

i32 ranges_chunk(const qt_op *op, qt_call *call) {
    Walk walk;
    walk_start(&walk, op, call->start, 0, call->count);
    find_ranges(call->out, (any_float *)call->out + walk.window, op, call, &walk, false);
    return 0;
}
