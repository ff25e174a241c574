/* dequantize. */
#include "walk.h"

/* Returns the largest magnitude, as bits. */
QT_INLINE i32 dequantize_tile(float *values, const any_float *codes, const any_float *scale,
                              const any_float *offset, i64 n, i32 distribute, Ahead ahead) {
    i32 largest[LANES] = {0};
    EACH_VECTOR(n) {
        prefetch(&ahead);
        EACH_LANE {
            values[i] = qt_dequantize(codes[i], scale[i], offset[i], distribute);
            largest[lane] = MAX(largest[lane], magnitude_bits(values[i]));
        }
    }
    return max_lanes(largest);
}

i64 run_dequantize(const qt_op *op, qt_call *call) {
    Walk walk;
    Parameter scales, offsets;
    float tile[TILE] ALIGNED, values[TILE] ALIGNED;
    i32 highest = magnitude_bits(qt_highest(op->target));
    walk_start(&walk, op, call->start, 0, call->count);
    parameter_stored(&scales, call->scale, op->scale_type, (float)op->global_scale, false);
    parameter_offsets(&offsets, op, call->offset, op->offset_type);
    while (walk_next(&walk)) {
        i64 n = walk.n;
        const any_float *codes = load_floats(tile, address(call->data, op->source, walk.index), op->source, n, 0);
        const any_float *scale = spread(&scales, &walk), *offset = spread(&offsets, &walk);
        Ahead ahead = look_ahead(op, call, walk.index, TILE);
        void *out = address(call->out, op->target, walk.index);
        i32 largest = op->distribute ? dequantize_tile(values, codes, scale, offset, n, 1, ahead)
                                     : dequantize_tile(values, codes, scale, offset, n, 0, ahead);
        if (largest <= highest) {
            store_ordinary(out, op->target, values, n);
            continue;
        }
        /* A product may overflow float32 itself, before it is narrowed. */
        for (i64 i = 0; i < n; i++) call->saturated += isinf(values[i]) && !isinf(codes[i]);
        for (i64 i = n; i % LANES; i++) values[i] = 0;
        call->saturated += store_floats(out, op->target, values, n, true);
    }
    return 0;
}
