/* What GPTQ's two kernels share: the arrays of a `Tile` in qtool/ops/round_tile.py, and the sums
 * that pass errors on. Each sum takes its terms from the last to the first, as the reference does.
 */
#ifndef QT_TILE_H
#define QT_TILE_H

#include "strip.h"

#define ABREAST 8 /* rows that are worked on together */

/* The arrays in each row of `given`, and of `found`. */
enum { WEIGHTS, GIVEN_ACROSS, GIVEN_DOWN, SCALES, SHIFTS, GIVEN_ARRAYS };
enum { LEVELS, ERRORS, ACROSS, FOUND_ARRAYS };

typedef struct {
    i64 height, width;
    const any_float *given, *column_shares, *row_shares;
    any_float *found;
} Tile;

QT_INLINE Tile tile_of(const qt_op *op, const qt_call *call) {
    return (Tile){
        call->count / op->columns, op->columns, call->data, call->scale, call->offset, call->out};
}
QT_INLINE const any_float *given(Tile tile, i64 row, i32 array) {
    return tile.given + (row * GIVEN_ARRAYS + array) * tile.width;
}
QT_INLINE any_float *found(Tile tile, i64 row, i32 array) {
    return tile.found + (row * FOUND_ARRAYS + array) * tile.width;
}

/* A matrix, with the distances between its rows and between its columns. */
typedef struct {
    const any_float *first;
    i64 row_step, column_step;
} Matrix;

QT_INLINE const any_float *place(Matrix m, i64 row, i64 column) {
    return m.first + row * m.row_step + column * m.column_step;
}

/* Adds a b to `sums`, where a is [rows, terms], and b is [terms, length] with contiguous rows.
 * If `rows` is a constant, the sums stay in registers. */
QT_INLINE void add_product(any_float *sums, i64 step, Matrix a, Matrix b, i64 rows, i64 terms,
                           i64 length) {
    i64 at = 0;
    for (; at + LANES <= length; at += LANES) {
        Floats held[ABREAST];
        UNROLLED for (i64 r = 0; r < rows; r++) held[r] = *(Floats *)(sums + r * step + at);
        for (i64 k = terms - 1; k >= 0; k--) {
            const Floats factors = *(const Floats *)place(b, k, at);
            UNROLLED for (i64 r = 0; r < rows; r++) held[r] += *place(a, r, k) * factors;
        }
        UNROLLED for (i64 r = 0; r < rows; r++) * (Floats *)(sums + r * step + at) = held[r];
    }
    for (; at < length; at++)
        for (i64 r = 0; r < rows; r++)
            for (i64 k = terms - 1; k >= 0; k--)
                sums[r * step + at] += *place(a, r, k) * *place(b, k, at);
}

/* Starts the `rows` rows from `top` on, once all below them are done. Their `across` is as it was
 * given, and `down` gets what they take from below. */
QT_INLINE void start_rows(Tile tile, i64 top, i64 rows, float *down) {
    const i64 width = tile.width, below = top + rows;
    const size_t bytes = (size_t)width * sizeof(float);
    for (i64 r = 0; r < rows; r++) {
        memcpy(found(tile, top + r, ACROSS), given(tile, top + r, GIVEN_ACROSS), bytes);
        if (tile.row_shares) memcpy(down + r * width, given(tile, top + r, GIVEN_DOWN), bytes);
    }
    if (!tile.row_shares || below == tile.height) return;
    Matrix shares = {tile.row_shares + below * tile.height + top, 1, tile.height};
    Matrix passed = {found(tile, below, ACROSS), FOUND_ARRAYS * width, 1};
    add_product(down, width, shares, passed, rows, tile.height - below, width);
}

#endif
