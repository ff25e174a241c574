/* Which block each value of a tile belongs to, and so which scale and offset it gets. */
#ifndef QT_WALK_H
#define QT_WALK_H

#include "tile.h"

/* Values within one row. They begin `phase` columns into `block`, and run on through its
 * successors. Blocks are numbered from the start of the window. */
typedef struct {
    i64 block, phase, length;
} Piece;

typedef struct {
    i64 shape[3], block[3], blocks[3];
    i64 first_block, window; /* as Grid.window */
    i64 index, n;            /* the current tile, counted from the start of the chunk */
    i64 pattern;             /* changes unless the tile has the same blocks as the one before */
    i64 piece_count;
    i32 shift;      /* value i takes item i >> shift of what `spread` returns */
    bool periodic;  /* whether all whole tiles have the same blocks */
    i64 tile, stop; /* the length of a whole tile, and the end of the last one */
    i64 place[3], block_place[3], phase[3]; /* of the value after the current tile */
    Piece pieces[TILE];
} Walk;

/* Starts before the first tile of `count` values from `index` on, within a chunk at `origin`. */
void walk_start(Walk *walk, const qt_op *op, i64 origin, i64 index, i64 count);
bool walk_next(Walk *walk);

/* How many values from `index` on make a short run of whole blocks. It fills whole bytes, or is all the rest. */
i64 whole_blocks(const qt_op *op, const qt_call *call, i64 index, i64 target);

/* One float32 for each block of a window, spread over each value of a tile. */
typedef struct {
    const void *stored; /* NULL if all blocks share one value */
    qt_type type;
    float global_scale;
    bool reciprocal;
    i64 pattern, first, count;
    const any_float *decoded; /* `count` blocks from `first` on */
    float cache[TILE] ALIGNED, spread[TILE + LANES] ALIGNED;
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

/* One item per value if the walk's `shift` is 0. Otherwise no vector spans two items. */
const any_float *spread(Parameter *p, const Walk *walk);

/* A vector of what `spread` returned. WITH_SHIFT makes SHIFTED a constant. */
QT_INLINE Floats load_spread(const any_float *items, bool shifted, i32 shift, i64 at) {
    if (shifted) return (float)items[at >> shift] - (Floats){0};
    return *(const Floats *)(items + at);
}
#define SPREAD(items, shift) load_spread(items, SHIFTED, shift, at)
#define WITH_SHIFT(shift, ...)                                                                     \
    if (shift) {                                                                                   \
        const bool SHIFTED = true;                                                                 \
        __VA_ARGS__;                                                                               \
    } else {                                                                                       \
        const bool SHIFTED = false;                                                                \
        __VA_ARGS__;                                                                               \
    }

#endif
