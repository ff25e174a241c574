/* The squared error of each block with a candidate scale, as a sum of integers. */
#include "calibrate.h"

QT_INLINE void cost_strip(u32 *costs, const i32 *codes, qt_type t, Operands in, FORM,
                          const any_float *first_scale, float parts, i32 is_first) {
    EACH_VECTOR(in.n) {
        LANES_OF(x, load_values(in.x.data, X, at));
        LANES_OF(restored, restore(codes, t, in, SHIFTED, at));
        LANES_OF(first, SPREAD(first_scale, in.shift));
        if (is_first) {
            EACH_LANE costs[i] = qt_error_cost(x[lane], restored[lane], first[lane], parts, 1);
        } else {
            EACH_LANE costs[i] = qt_error_cost(x[lane], restored[lane], first[lane], parts, 0);
        }
    }
}

QT_INLINE u64 sum_costs(const u32 *costs, i64 n) {
    u64 sum = 0;
    EACH(n) sum += costs[i];
    return sum;
}

static void add_costs(any_u64 *sums, const u32 *costs, const Walk *w) {
    i64 width = w->block[2];
    for (const Piece *piece = w->pieces; piece < w->pieces + w->piece_count;
         costs += piece++->length) {
        any_u64 *sum = sums + piece->block;
        if (width == 1) {
            EACH(piece->length) sum[i] += costs[i];
            continue;
        }
        for (i64 from = 0, room = width - piece->phase, n; from < piece->length;
             from += n, room = width) {
            n = MIN(room, piece->length - from);
            *sum++ += n == 32 ? sum_costs(costs + from, 32) : sum_costs(costs + from, n);
        }
    }
}

void find_costs(any_u64 *sums, const qt_op *op, const qt_call *call, Walk *walk, const void *scale,
                const void *offset, const void *first_scale, bool is_first) {
    float strip[STRIP] ALIGNED, parts = qt_error_parts(op->target);
    i32 codes[STRIP] ALIGNED;
    u32 costs[STRIP] ALIGNED;
    qt_call unused = {0};
    Parameters p;
    Parameter first;
    parameters_start(&p, op, scale, FLOAT32, 1, offset, FLOAT32);
    parameter_stored(&first, first_scale, FLOAT32, 1, false);
    memset(sums, 0, walk->window * sizeof(u64));
    while (walk_next(walk)) {
        Operands in = load_operands(strip, op, call, walk, &p, true);
        const any_float *firsts = spread(&first, walk);
        quantize_strip(codes, &in, op->target, op->rule, stay_at(strip), &unused);
        WITH_CODES(op->target, WITH_OPERANDS(&in, cost_strip(costs, codes, T, in, X, SHIFTED,
                                                             firsts, parts, is_first)))
        add_costs(sums, costs, walk);
    }
}

i32 costs_chunk(const qt_op *op, qt_call *call) {
    Walk walk;
    for (i64 k = 0; k < op->candidates; k++) {
        walk_start(&walk, op, call->start, 0, call->count);
        i64 row = k * walk.window;
        find_costs((any_u64 *)call->out + row, op, call, &walk, (any_float *)call->scale + row,
                   (any_float *)call->offset + row, call->scale, k == 0);
    }
    return 0;
}
