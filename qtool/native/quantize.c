/* quantize with given scales, and its error statistics. */
#include "quantize.h"

QT_INLINE void quantize_as(i32 *codes, const Operands *in, qt_type t, qt_rule rule, const float *limits,
                           Ahead ahead, qt_call *tally) {
    const any_float *x = in->x, *factor = in->factor, *offset = in->offset;
    float lowest = limits ? limits[0] : 0, highest = limits ? limits[1] : 0;
    i32 saturated[LANES] = {0}, nans[LANES] = {0};
    i64 n = in->n;
    EACH_VECTOR(n) {
        prefetch(&ahead);
        EACH_LANE {
            i32 outside, is_nan = x[i] != x[i];
            codes[i] = limits ? qt_quantize_within(x[i], factor[i], offset[i], lowest, highest, rule, &outside)
                              : qt_quantize(x[i], factor[i], offset[i], t, rule, &outside);
            saturated[lane] += outside;
            nans[lane] += is_nan;
        }
    }
    tally->saturated += sum_lanes(saturated);
    tally->nans += sum_lanes(nans) - (-n & (LANES - 1));
}

#define IF_RULE(is_reciprocal, when, ...)                                                          \
    if (rule.reciprocal == is_reciprocal && rule.offset == when) {                                 \
        WITH_ROUNDING(rule.rounding, const qt_rule RULE = {is_reciprocal, when, ROUNDING}; __VA_ARGS__) \
    }
#define WITH_RULE(...)                                                                             \
    IF_RULE(0, QT_OFFSET_AFTER, __VA_ARGS__) IF_RULE(0, QT_OFFSET_BEFORE, __VA_ARGS__)             \
    IF_RULE(1, QT_OFFSET_AFTER, __VA_ARGS__) IF_RULE(1, QT_OFFSET_BEFORE, __VA_ARGS__)             \
    IF_RULE(1, QT_OFFSET_FUSED, __VA_ARGS__)

void quantize_tile(i32 *codes, const Operands *in, qt_type t, qt_rule rule, Ahead ahead, qt_call *tally) {
    if (t.kind == QT_FLOAT) {
        WITH_SMALL_FLOAT(t, quantize_as(codes, in, T, (qt_rule){0}, NULL, ahead, tally))
    } else if (t.bits == 32) {
        WITH_RULE(quantize_as(codes, in, INT32, RULE, NULL, ahead, tally))
    } else {
        float limits[2] = {qt_lowest(t), qt_highest(t)};
        WITH_RULE(quantize_as(codes, in, t, RULE, limits, ahead, tally))
    }
}

/* Tallies the error in float32. False, with nothing tallied, if a value is not finite or the
 * squares are too near either end of float32's range. */
QT_INLINE bool measure_quickly(const i32 *codes, const Operands *in, const qt_type T, qt_call *tally) {
    float signals[LANES] = {0}, noises[LANES] = {0}, signal = 0, noise = 0;
    i32 errors[LANES] = {0};
    EACH_VECTOR(in->n) EACH_LANE {
        float error = in->x[i] - RESTORED(i);
        signals[lane] += in->x[i] * in->x[i];
        noises[lane] += error * error;
        errors[lane] = MAX(errors[lane], magnitude_bits(error));
    }
    for (int lane = 0; lane < LANES; lane++) signal += signals[lane], noise += noises[lane];
    if (!(signal > 0x1p-100f && noise > 0x1p-100f && signal + noise <= QT_FLOAT_MAX)) return false;
    tally->signal += signal;
    tally->noise += noise;
    tally->max_error = MAX(tally->max_error, qt_float(max_lanes(errors)));
    return true;
}

QT_INLINE void measure(const i32 *codes, const Operands *in, const qt_type T, qt_call *tally) {
    if (in->n % LANES == 0 && measure_quickly(codes, in, T, tally)) return;
    double signals[LANES] = {0}, noises[LANES] = {0};
    i32 errors[LANES] = {0};
    EACH_VECTOR(in->n) EACH_LANE {
        u32 keep = magnitude_bits(in->x[i]) < (i32)QT_INFINITY_BITS ? ~0u : 0;
        float x = qt_float(qt_bits(in->x[i]) & keep), error = qt_float(qt_bits(x - RESTORED(i)) & keep);
        signals[lane] += (double)x * x;
        noises[lane] += (double)error * error;
        errors[lane] = MAX(errors[lane], magnitude_bits(error));
    }
    for (int lane = 0; lane < LANES; lane++) tally->signal += signals[lane], tally->noise += noises[lane];
    tally->max_error = MAX(tally->max_error, qt_float(max_lanes(errors)));
}

void parameters_start(Parameters *p, const qt_op *op, const void *scale, qt_type scale_type,
                      const void *offset, qt_type offset_type) {
    bool reciprocal = op->rule.reciprocal && op->target.kind != QT_FLOAT;
    parameter_stored(&p->scale, scale, scale_type, (float)op->global_scale, false);
    parameter_stored(&p->factor, scale, scale_type, (float)op->global_scale, reciprocal);
    parameter_offsets(&p->offset, op, offset, offset_type);
}

Operands load_operands(float *tile, const qt_op *op, const qt_call *call, const Walk *walk,
                       Parameters *p, bool wanted) {
    const any_float *factor = spread(&p->factor, walk);
    const any_float *scale = wanted && p->factor.reciprocal ? spread(&p->scale, walk) : factor;
    const any_float *x = load_source(tile, op, call, walk->index, walk->n);
    return (Operands){x, scale, factor, spread(&p->offset, walk), walk->n};
}

void quantize_walk(const qt_op *op, qt_call *call, Walk *walk, Parameters *p, i64 lead) {
    float tile[TILE] ALIGNED;
    i32 codes[TILE] ALIGNED;
    while (walk_next(walk)) {
        Operands in = load_operands(tile, op, call, walk, p, op->stats);
        quantize_tile(codes, &in, op->target, op->rule, look_ahead(op, call, walk->index, lead), call);
        store_codes(address(call->out, op->target, walk->index), op->target.bits, codes, in.n);
        if (op->stats) { WITH_CODES(op->target, measure(codes, &in, T, call)) }
    }
}

i64 run_quantize(const qt_op *op, qt_call *call) {
    Walk walk;
    Parameters p;
    walk_start(&walk, op, call->start, 0, call->count);
    parameters_start(&p, op, call->scale, op->scale_type, call->offset, op->offset_type);
    quantize_walk(op, call, &walk, &p, TILE);
    return 0;
}
