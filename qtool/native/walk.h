/* Which block each value of a strip belongs to, and so which scale and offset it gets. */
#ifndef QT_WALK_H
#define QT_WALK_H

#include "strip.h"

/* Values within one row. They begin `phase` columns into `block`, and go on through the
 * next blocks. Blocks are numbered from the start of the window. */
typedef struct {
    i64 block, phase, length;
} Piece;

/* The `shift` of a strip that lies in one block, so that every value takes the first item. */
#define EVERY_VALUE 31

/* A position in a chunk, which `walk_next` moves on by one strip. The triples are over the planes,
 * rows and columns of the grid: `place` is a value, `block_place` its block, and `phase` how far
 * into that block it lies. */
typedef struct {
    i64 shape[3], block[3], blocks[3];
    i64 first_block, window; /* as Grid.window */
    i64 index, n;            /* the current strip, counted from the start of the chunk */
    i64 pattern;             /* changes unless the strip has the same blocks as the one before */
    i64 piece_count;
    i32 shift;       /* value i takes item i >> shift of what `spread` returns */
    bool periodic;   /* whether all whole strips have the same blocks */
    i64 strip, stop; /* the length of a whole strip, and the end of the last one */
    i64 place[3], block_place[3], phase[3]; /* of the value after the current strip */
    Piece pieces[STRIP];
} Walk;

/* Starts before the first strip of `count` values from `index` on, within a chunk at `origin`. */
void walk_start(Walk *walk, const qt_op *op, i64 origin, i64 index, i64 count);
bool walk_next(Walk *walk);

/* How many values from `index` on make a span: whole blocks, of about `target` values. It fills
 * whole bytes, or is all the rest. */
i64 whole_blocks(const qt_op *op, const qt_call *call, i64 index, i64 target);

/* One float32 for each block of a window, spread over each value of a strip. */
typedef struct {
    const void *stored; /* NULL if all blocks share one value */
    qt_type type;
    float global_scale;
    bool reciprocal;
    i64 pattern, first, count;
    const any_float *decoded; /* `count` blocks from `first` on */
    float cache[STRIP] ALIGNED, spread[STRIP + LANES] ALIGNED;
} Parameter;

/* What divides the stored scales of these codes. */
QT_INLINE float global_scale_of(const qt_op *op, qt_type codes) {
    return qt_has_global_scale(codes) ? (float)op->global_scale : 1;
}

void parameter_stored(Parameter *p, const void *stored, qt_type t, float global_scale,
                      bool reciprocal);

/* The offsets: one per block in `stored`, or without that the op's. */
void parameter_offsets(Parameter *p, const qt_op *op, const void *stored, qt_type t);

/* Points at the same kind of values for another window. */
void parameter_move(Parameter *p, const void *stored);

/* The parameter for the walk's current strip: one item per value if the walk's `shift` is 0, and
 * otherwise one per 2^shift values, which is at least a vector. */
const any_float *spread(Parameter *p, const Walk *walk);

/* A vector of what `spread` returned. WITH_SHIFT makes SHIFTED a constant. */
QT_INLINE Floats load_spread(const any_float *items, bool shifted, i32 shift, i64 at) {
    if (shifted) return (float)items[at >> shift] - (Floats){0};
    return *(const Floats *)(items + at);
}
#define SPREAD(items, shift) load_spread(items, SHIFTED, shift, at)
#define WITH_SHIFT(shift, ...) \
    if (shift) { \
        const bool SHIFTED = true; \
        __VA_ARGS__; \
    } else { \
        const bool SHIFTED = false; \
        __VA_ARGS__; \
    }

#endif
