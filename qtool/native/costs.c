/* The squared error of each block with a candidate scale, as a sum of integers. */
#include "calibrate.h"

QT_INLINE void cost_strip(u32 *costs, const i32 *codes, qt_type t, Operands in, FORM,
                          const any_float *first_scale, float parts, i32 is_first) {
    EACH_VECTOR(in.n) {
        LANES_OF(x, load_values(in.x.data, X, at));
        LANES_OF(restored, restore(codes, t, in, SHIFTED, at));
        LANES_OF(first, SPREAD(first_scale, in.shift));
        EACH_LANE costs[i] = qt_error_cost(x[lane], restored[lane], first[lane], parts, is_first);
    }
}

/* The weights of the walk's current strip: in `strip`, unless they already lie side by side. */
static const any_u32 *load_weights(u32 *strip, const qt_op *op, const qt_call *call,
                                   const Walk *w) {
    const any_u32 *weights = call->packed;
    i64 column = w->index % op->columns;
    if (column + w->n <= op->columns) return weights + column;
    for (i64 at = 0, n; at < w->n; at += n, column = 0) {
        n = MIN(op->columns - column, w->n - at);
        memcpy(strip + at, weights + column, n * sizeof(u32));
    }
    return strip;
}

typedef struct {
    const u32 *costs;
    const any_u32 *weights;
    bool weighted; /* a constant */
} Terms;

QT_INLINE u64 term(Terms t, i64 at) { return (u64)t.costs[at] * (t.weighted ? t.weights[at] : 1); }

QT_INLINE u64 sum_terms(Terms t, i64 from, i64 n) {
    u64 sum = 0;
    EACH(n) sum += term(t, from + i);
    return sum;
}

QT_INLINE void add_costs(any_u64 *sums, Terms t, const Walk *w) {
    i64 width = w->block[2], at = 0;
    for (const Piece *piece = w->pieces; piece < w->pieces + w->piece_count;
         at += piece++->length) {
        any_u64 *sum = sums + piece->block;
        if (width == 1) {
            EACH(piece->length) sum[i] += term(t, at + i);
            continue;
        }
        for (i64 from = 0, room = width - piece->phase, n; from < piece->length;
             from += n, room = width) {
            n = MIN(room, piece->length - from);
            *sum++ += n == 32 ? sum_terms(t, at + from, 32) : sum_terms(t, at + from, n);
        }
    }
}

void find_costs(any_u64 *sums, const qt_op *op, const qt_call *call, Walk *walk, const void *scale,
                const void *offset, const void *first_scale, bool is_first) {
    float strip[STRIP] ALIGNED, parts = qt_error_parts(op->target);
    i32 codes[STRIP] ALIGNED;
    u32 costs[STRIP] ALIGNED, weights[STRIP] ALIGNED;
    qt_call unused = {0};
    Parameters p;
    Parameter first;
    parameters_start(&p, op, scale, FLOAT32, 1, offset, FLOAT32);
    parameter_stored(&first, first_scale, FLOAT32, 1, false);
    memset(sums, 0, walk->window * sizeof(u64));
    while (walk_next(walk)) {
        Operands in = load_operands(strip, op, call, walk, &p, true);
        const any_float *firsts = spread(&first, walk);
        quantize_strip(codes, &in, op->target, op->rule, NO_TRAFFIC, &unused);
        WITH_CODES(op->target, WITH_OPERANDS(&in, cost_strip(costs, codes, T, in, X, SHIFTED,
                                                             firsts, parts, is_first)))
        if (call->packed)
            add_costs(sums, (Terms){costs, load_weights(weights, op, call, walk), true}, walk);
        else add_costs(sums, (Terms){costs, NULL, false}, walk);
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
