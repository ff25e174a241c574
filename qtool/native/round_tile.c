/* The inner loop of GPTQ, which qtool/ops/round_tile.py defines.
 *
 * A tile is rounded in patches of a few rows and columns. Within a patch each error is passed on at
 * once. The rest of the tile gets a whole patch's errors in one product. */

#include "tile.h"

#define PATCH_WIDTH 16

typedef struct {
    i64 top, rows, left, columns;
} Patch;

/* How a weight is rounded. With `nearest`, the type is one of ggml's, and `type` is not used. */
typedef struct {
    qt_type type;
    qt_rule rule;
    const any_float *nearest;
    float low, high; /* in half steps */
} Rounding;

/* Returns what the level that is nearest to `target` stands for. */
QT_INLINE float round_one(Rounding how, float target, float scale, float shift, any_float *level,
                          i64 *saturated) {
    if (how.nearest) {
        float steps = scale == 0 ? 0 : (target + shift) / scale;
        *level = how.nearest[(i32)(qt_clamp(floorf(2 * steps), how.low, how.high) - how.low)];
        return scale * *level - shift;
    }
    i32 clamped;
    *level =
        qt_code_value(qt_quantize(target, scale, shift, how.type, how.rule, &clamped), how.type);
    *saturated += clamped;
    return (*level - shift) * scale;
}

/* Goes through a patch by anti-diagonals, whose roundings overlap. Returns how many it clamped. */
QT_INLINE i64 round_patch(Tile tile, Patch patch, const float *down_of_rows, Rounding how) {
    const i64 top = patch.top, left = patch.left, rows = patch.rows, columns = patch.columns;
    float down[PATCH_WIDTH][ABREAST] ALIGNED = {{0}}, row_shares[ABREAST][ABREAST] ALIGNED = {{0}};
    for (i64 r = 0; tile.row_shares && r < rows; r++) {
        for (i64 c = 0; c < columns; c++) down[c][r] = down_of_rows[r * tile.width + left + c];
        EACH(rows) row_shares[r][i] = tile.row_shares[(top + r) * tile.height + top + i];
    }
    i64 saturated = 0;
    for (i64 front = rows + columns - 2; front >= 0; front--) {
        for (i64 r = MAX(0, front - columns + 1); r < MIN(rows, front + 1); r++) {
            const i64 c = front - r, row = top + r, at = left + c;
            any_float *across = found(tile, row, ACROSS) + left;
            const float weight = given(tile, row, WEIGHTS)[at], taken = across[c];
            const float target = tile.row_shares ? weight + taken + down[c][r] : weight + taken;
            const float error = weight - round_one(how, target, given(tile, row, SCALES)[at],
                                                   given(tile, row, SHIFTS)[at],
                                                   found(tile, row, LEVELS) + at, &saturated);
            found(tile, row, ERRORS)[at] = error;
            const any_float *column_shares = tile.column_shares + at * tile.width + left;
            EACH(columns) across[i] += error * column_shares[i];
            if (tile.row_shares) EACH(ABREAST) down[c][i] += (taken + error) * row_shares[r][i];
        }
    }
    return saturated;
}

/* Rounds `rows` rows from `top` on, and returns how many weights it clamped. */
QT_INLINE i64 round_rows(Tile tile, i64 top, i64 rows, float *down, Rounding how) {
    const i64 width = tile.width, step = FOUND_ARRAYS * width;
    i64 saturated = 0;
    start_rows(tile, top, rows, down);
    for (i64 left = (width - 1) / PATCH_WIDTH * PATCH_WIDTH; left >= 0; left -= PATCH_WIDTH) {
        const i64 columns = MIN(PATCH_WIDTH, width - left);
        /* A whole patch gets a copy in which the compiler knows its width. */
        if (columns == PATCH_WIDTH)
            saturated += round_patch(tile, (Patch){top, rows, left, PATCH_WIDTH}, down, how);
        else saturated += round_patch(tile, (Patch){top, rows, left, columns}, down, how);
        Matrix errors = {found(tile, top, ERRORS) + left, step, 1};
        Matrix shares = {tile.column_shares + left * width, width, 1};
        add_product(found(tile, top, ACROSS), step, errors, shares, rows, columns, left);
    }
    for (i64 row = top; row < top + rows; row++) {
        EACH(width) found(tile, row, ACROSS)[i] += found(tile, row, ERRORS)[i];
    }
    return saturated;
}

QT_INLINE i64 sweep(Tile tile, float *down, Rounding how) {
    i64 saturated = 0, left_over = tile.height;
    for (; left_over >= ABREAST; left_over -= ABREAST)
        saturated += round_rows(tile, left_over - ABREAST, ABREAST, down, how);
    while (left_over--) saturated += round_rows(tile, left_over, 1, down, how);
    return saturated;
}

i32 round_tile_chunk(const qt_op *op, qt_call *call) {
    const Tile tile = tile_of(op, call);
    float *down = qt_allocate((size_t)(ABREAST * tile.width) * sizeof(float));
    if (!down) return -1;
    const Rounding how = {op->target,
                          {.rounding = op->rule.rounding},
                          call->table,
                          (float)(2 * op->lowest),
                          (float)(2 * op->highest)};
    /* Each branch is a copy in which the compiler knows the kind of type. */
    if (how.nearest) call->saturated = sweep(tile, down, how);
    else if (how.type.kind == QT_FLOAT) call->saturated = sweep(tile, down, how);
    else call->saturated = sweep(tile, down, how);
    qt_free(down);
    return 0;
}
