/* Which block each value of a tile belongs to, and so which scale and offset it gets. */
#ifndef QT_WALK_H
#define QT_WALK_H

#include "tile.h"

/* Values within one row. They begin `phase` columns into `block`, and run on through its
 * successors. Blocks are numbered from the start of the window. */
typedef struct { i64 block, phase, length; } Piece;

typedef struct {
    i64 shape[3], block[3], blocks[3];
    i64 first_block, window; /* as Grid.window */
    i64 index, n;            /* the current tile, counted from the start of the chunk */
    i64 pattern;             /* changes unless the tile has the same blocks as the one before */
    i64 piece_count;
    /* Private: the tile length, and the place after the current tile. */
    i64 origin, stop, tile, place[3], block_place[3], phase[3];
    bool periodic;
    Piece pieces[TILE];
} Walk;

/* Starts before the first tile of `count` values from `index` on, within a chunk at `origin`. */
void walk_start(Walk *walk, const qt_op *op, i64 origin, i64 index, i64 count);
bool walk_next(Walk *walk);

/* How many values from `index` on make a short run of whole blocks. It is even, or all the rest. */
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

void parameter_stored(Parameter *p, const void *stored, qt_type t, float global_scale, bool reciprocal);

/* The offsets: one per block in `stored`, or without that the op's. */
void parameter_offsets(Parameter *p, const qt_op *op, const void *stored, qt_type t);

/* Points at the same kind of values for another window. */
void parameter_move(Parameter *p, const void *stored);

const any_float *spread(Parameter *p, const Walk *walk);

/* Runs a statement for each run of the tile within one block: `length` values from `from` on. */
#define EACH_RUN(walk, ...)                                                                        \
    for (i64 p_ = 0, from = 0, width_ = (walk)->block[2]; p_ < (walk)->piece_count; p_++) {        \
        Piece piece_ = (walk)->pieces[p_];                                                         \
        i64 block = piece_.block, stop_ = from + piece_.length, room_ = width_ - piece_.phase;     \
        for (i64 length; from < stop_; from += length, room_ = width_, block++) {                  \
            length = MIN(room_, stop_ - from);                                                     \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
    }

#endif
