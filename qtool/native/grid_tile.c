/* GPTQ's inner loop for ggml's grid types: ops/ggml/grid_tile.py, with the search of grids.py.
 * Each group rests on the one before it, so here the lanes hold the vectors of the grid.
 * The call's `table` has the grid's levels as floats: the first of each vector, then the second. */
#include "tile.h"

enum { GROUP = 8, CODE_MASK = 1023 };

/* Each of a group's values gets 1 or -1. With `even`, an even number of them get -1. */
static void choose_signs(const float *x, const any_float *w, float smallest, bool even,
                         float *signs) {
    i32 odd = 0, cheapest = 0;
    float lowest = INFINITY;
    for (i32 i = 0; i < GROUP; i++) {
        signs[i] = x[i] < 0 ? -1 : 1, odd ^= x[i] < 0;
        float wrong = fabsf(x[i]) + smallest, right = qt_min(fabsf(x[i]) - smallest, 0);
        float loss = w[i] * (wrong * wrong - right * right);
        if (loss < lowest) lowest = loss, cheapest = i;
    }
    if (even && odd) signs[cheapest] = -signs[cheapest];
}

QT_INLINE i32 nearest_vector(const any_float *levels, i32 count, i32 together, const float *x,
                             const any_float *w, float step) {
    i32 least[LANES], found = INT32_MAX;
    ALL_LANES least[i] = found;
    EACH_VECTOR(count) {
        Floats halves[2] = {{0}, {0}};
        UNROLLED for (i32 k = 0; k < together; k++) {
            Floats miss = x[k] - step * *(const Floats *)(levels + k * count + at);
            halves[2 * k / together] += w[k] * miss * miss;
        }
        LANES_OF(errors, halves[0] + halves[1]);
        EACH_LANE {
            i32 key = ((i32)qt_bits(errors[lane]) & ~CODE_MASK) | (i32)i;
            least[lane] = MIN(key, least[lane]);
        }
    }
    for (i32 i = 0; i < LANES; i++) found = MIN(found, least[i]);
    return found & CODE_MASK;
}

/* Gives a group's `targets` their codes, and puts what those stand for in their place. */
static void round_group(const qt_op *op, const any_float *levels, const any_float *w, float step,
                        float *targets, any_float *codes) {
    const i32 count = op->candidates, together = (i32)op->depth;
    float signs[GROUP];
    choose_signs(targets, w, step * (float)op->lowest, op->variant, signs);
    for (i32 i = 0; i < GROUP; i++) targets[i] *= signs[i];
    for (i32 at = 0; at < GROUP; at += together) {
        i32 code = together == 8 ? nearest_vector(levels, count, 8, targets + at, w + at, step)
                                 : nearest_vector(levels, count, 4, targets + at, w + at, step);
        for (i32 i = at; i < at + together; i++) {
            codes[i] = signs[i] * (float)(code + 1);
            targets[i] = step * levels[(i - at) * count + code] * signs[i];
        }
    }
}

/* The op has the grid's size in `candidates`, a vector's length in `depth`, its least level in
 * `lowest`, and in `variant` whether the signs are even. */
i32 grid_tile_chunk(const qt_op *op, qt_call *call) {
    const Tile tile = tile_of(op, call);
    const i64 width = tile.width;
    float *down = qt_allocate((size_t)width * sizeof(float));
    if (!down) return -1;
    for (i64 row = tile.height - 1; row >= 0; row--) {
        const any_float *weights = given(tile, row, WEIGHTS);
        any_float *errors = found(tile, row, ERRORS), *across = found(tile, row, ACROSS);
        start_rows(tile, row, 1, down);
        for (i64 at = width - GROUP; at >= 0; at -= GROUP) {
            float values[GROUP], error[GROUP];
            for (i32 k = 0; k < GROUP; k++) {
                values[k] = weights[at + k] + across[at + k];
                if (tile.row_shares) values[k] += down[at + k];
            }
            round_group(op, call->table, given(tile, row, SHIFTS) + at,
                        given(tile, row, SCALES)[at], values, found(tile, row, LEVELS) + at);
            for (i32 k = 0; k < GROUP; k++) {
                errors[at + k] = error[k] = weights[at + k] - values[k];
                across[at + k] += error[k];
            }
            const any_float *shares = tile.column_shares + at * width;
            EACH(at) {
                float passed = error[0] * shares[i];
                UNROLLED for (i32 k = 1; k < GROUP; k++) passed += error[k] * shares[k * width + i];
                across[i] += passed;
            }
        }
    }
    qt_free(down);
    return 0;
}
