/* The inner loop of GPTQ. qtool/ops/round_tile.py defines it, and the order of its arrays. */

#include "strip.h"

#define ABREAST 8 /* rows on one front: their roundings overlap, and their arrays stay in cache */

/* Adds a multiple of `shares`, which are zero from `used` on, in whole vectors where it can. */
QT_INLINE void pass_on(float *restrict sums, const float *restrict shares, float error, i64 used,
                       i64 length) {
    i64 i = 0;
    for (; i < used && i + LANES <= length; i += LANES)
        *(Floats *)(sums + i) += error * *(const Floats *)(shares + i);
    for (; i < used; i++) sums[i] += error * shares[i];
}

/* With `nearest`, the type is one of ggml's, and `t` is not used. */
QT_INLINE void sweep(const qt_op *op, qt_call *call, float *across, qt_type t,
                     const float *nearest) {
    const i64 size = call->count, width = op->columns, height = size / width;
    const float *weights = call->data, *scales = weights + 3 * size, *shifts = weights + 4 * size;
    const float *column_shares = call->scale, *row_shares = call->offset;
    float *levels = call->out, *errors = levels + size, *down = across + size;
    const float low = (float)(2 * op->lowest), high = (float)(2 * op->highest);
    const qt_rule rule = {.rounding = op->rule.rounding};
    i64 saturated = 0;
    for (i64 bottom = height - 1; bottom >= 0; bottom -= ABREAST) {
        for (i64 front = width - 1; front > -ABREAST; front--) {
            for (i64 lag = MAX(0, -front); lag < MIN(MIN(ABREAST, bottom + 1), width - front);
                 lag++) {
                i64 row = bottom - lag, column = front + lag, at = row * width + column;
                float target = weights[at] + across[at], scale = scales[at], level, value;
                if (row_shares) target += down[column * height + row];
                if (nearest) {
                    float steps = scale == 0 ? 0 : (target + shifts[at]) / scale;
                    level = nearest[(i32)(qt_clamp(floorf(2 * steps), low, high) - low)];
                    value = scale * level - shifts[at];
                } else {
                    i32 clamped;
                    level =
                        qt_code_value(qt_quantize(target, scale, shifts[at], t, rule, &clamped), t);
                    value = (level - shifts[at]) * scale;
                    saturated += clamped;
                }
                float error = weights[at] - value, whole = across[at] + error;
                pass_on(across + row * width, column_shares + column * width, error, column, width);
                if (row_shares)
                    pass_on(down + column * height, row_shares + row * height, whole, row, height);
                levels[at] = level, errors[at] = error;
            }
        }
    }
    for (i64 at = 0; at < size; at++) errors[size + at] = across[at] + errors[at];
    call->saturated = saturated;
}

i32 round_tile_chunk(const qt_op *op, qt_call *call) {
    const size_t bytes = (size_t)call->count * sizeof(float);
    float *sums = qt_allocate((2 * bytes + 63) / 64 * 64); /* across, and then down */
    if (!sums) return -1;
    memcpy(sums, (const char *)call->data + bytes, 2 * bytes);
    qt_type t = op->target;
    if (call->table) {
        sweep(op, call, sums, t, call->table);
    } else if (t.kind == QT_FLOAT) {
        sweep(op, call, sums, t, NULL);
    } else {
        sweep(op, call, sums, t, NULL); /* a copy in which the compiler knows that it is no float */
    }
    qt_free(sums);
    return 0;
}
