/* quantize with given scales, and its error statistics. */
#include "quantize.h"

#include "pack.h"

#define LOAD_OPERANDS \
    LANES_OF(x, load_values(in.x.data, X, at)); \
    LANES_OF(factor, SPREAD(in.factor, in.shift)); \
    LANES_OF(offset, SPREAD(in.offset, in.shift))

/* The loop for all but int32 codes. It takes a NaN for a saturated value, and returns whether
 * there may have been one: a product with zero is the cheapest way to see that. */
QT_INLINE bool quantize_as(i32 *codes, Operands in, FORM, qt_type t, float lowest, float highest,
                           float added_zero, qt_rule rule, Traffic traffic, qt_call *tally) {
    i32 saturated[LANES] = {0};
    Floats zero = {0};
    EACH_VECTOR(in.n) {
        move_traffic(&traffic, at);
        LOAD_OPERANDS;
        zero *= *(Floats *)x;
        EACH_LANE {
            i32 outside;
            if (t.kind == QT_FLOAT) {
                codes[i] =
                    qt_float_code(qt_divide(x[lane], factor[lane]) + added_zero, t, &outside);
            } else {
                float code = qt_integer_code(x[lane], factor[lane], offset[lane], rule);
                float clamped = qt_clamp(code, lowest, highest);
                codes[i] = (i32)clamped;
                outside = clamped != code;
            }
            saturated[lane] = outside ? saturated[lane] + 1 : saturated[lane];
        }
    }
    tally->saturated += sum_lanes(saturated);
    Ints unordered = zero != zero;
    return sum_lanes((const i32 *)&unordered);
}

/* Gives each NaN the code of 0.0, which is the offset, and takes it out of `saturated`. */
QT_INLINE void mend_nans(i32 *codes, Operands in, FORM, float lowest, float highest,
                         qt_call *tally) {
    i32 nans[LANES] = {0};
    EACH_VECTOR(in.n) {
        LOAD_OPERANDS;
        EACH_LANE {
            i32 code = codes[i], zero = (i32)qt_clamp(offset[lane], lowest, highest);
            codes[i] = x[lane] != x[lane] ? zero : code;
            nans[lane] += x[lane] != x[lane];
        }
    }
    tally->saturated -= sum_lanes(nans);
    tally->nans += sum_lanes(nans);
}

QT_INLINE void quantize_to_int32(i32 *codes, Operands in, FORM, i32 narrow, qt_rule rule,
                                 Traffic traffic, qt_call *tally) {
    i32 saturated[LANES] = {0}, nans[LANES] = {0};
    qt_type t = INT(32);
    t.narrow = narrow;
    EACH_VECTOR(in.n) {
        move_traffic(&traffic, at);
        LOAD_OPERANDS;
        EACH_LANE {
            i32 outside;
            codes[i] = qt_quantize(x[lane], factor[lane], offset[lane], t, rule, &outside);
            saturated[lane] += outside;
            nans[lane] += x[lane] != x[lane];
        }
    }
    tally->saturated += sum_lanes(saturated);
    tally->nans += sum_lanes(nans);
}

#define IF_RULE(is_reciprocal, when, ...) \
    if (rule.reciprocal == is_reciprocal && rule.offset == when) { \
        WITH_ROUNDING(rule.rounding, const qt_rule RULE = {is_reciprocal, when, ROUNDING}; \
                      __VA_ARGS__) \
    }
#define WITH_RULE(...) \
    IF_RULE(0, QT_OFFSET_AFTER, __VA_ARGS__) \
    IF_RULE(0, QT_OFFSET_BEFORE, __VA_ARGS__) \
    IF_RULE(1, QT_OFFSET_AFTER, __VA_ARGS__) \
    IF_RULE(1, QT_OFFSET_BEFORE, __VA_ARGS__) \
    IF_RULE(1, QT_OFFSET_FUSED, __VA_ARGS__)

void quantize_strip(i32 *codes, const Operands *in, qt_type t, qt_rule rule, Traffic traffic,
                    qt_call *tally) {
    float lowest = qt_lowest(t), highest = qt_highest(t);
    bool suspect = false;
    if (t.kind == QT_FLOAT) {
        float zero = qt_added_zero(t); /* T states only the element */
        WITH_SMALL_FLOAT(
            t, WITH_OPERANDS(in, suspect = quantize_as(codes, *in, X, SHIFTED, T, 0, 0, zero,
                                                       (qt_rule){0}, traffic, tally)))
    } else if (t.bits < 32) {
        WITH_RULE(WITH_OPERANDS(in, suspect = quantize_as(codes, *in, X, SHIFTED, INT(16), lowest,
                                                          highest, 0, RULE, traffic, tally)))
    } else {
        WITH_RULE(WITH_SHIFT(in->shift, quantize_to_int32(codes, *in, FLOAT32, SHIFTED, t.narrow,
                                                          RULE, traffic, tally)))
    }
    if (suspect) { WITH_OPERANDS(in, mend_nans(codes, *in, X, SHIFTED, lowest, highest, tally)) }
    tally->nans -= -in->n & (LANES - 1); /* the padding */
}

#ifdef PACKED
/* False, with nothing tallied, if a code may be NaN or beyond int32. `packer_adds` says that the
 * packer has the offset, so that the conversion to integers can round ties to even. */
QT_INLINE bool quantize_packed(Packer p, Operands in, FORM, qt_rule rule, bool packer_adds,
                               Traffic traffic, qt_call *tally) {
    for (i64 first = 0; first < in.n; first += PACKED) {
        Ints codes[4];
        UNROLLED for (i64 k = 0, at = first; k < 4; k++, at += LANES) {
            move_traffic(&traffic, at);
            LOAD_OPERANDS;
            if (packer_adds) {
                ALL_LANES x[i] = qt_scaled(x[i], factor[i], rule);
                if (rule.rounding != QT_HALF_EVEN) ALL_LANES x[i] = qt_round(x[i], rule.rounding);
            } else {
                ALL_LANES x[i] = qt_integer_code(x[i], factor[i], offset[i], rule);
            }
            codes[k] = to_integers(x);
        }
        pack(&p, first, codes);
    }
    if (saw_minimum(&p)) return false;
    tally->saturated += count_clamped(&p, in.n);
    return true;
}
#endif

void quantize_into(void *out, const Operands *in, qt_type t, qt_rule rule, Traffic traffic,
                   qt_call *tally) {
#ifdef PACKED
    if (can_pack(t, in->n)) {
        i32 lowest = (i32)qt_lowest(t), highest = (i32)qt_highest(t);
        bool done = false;
#define PACK(packer_adds) \
    WITH_OPERANDS(in, done = quantize_packed(p, *in, X, SHIFTED, RULE, packer_adds, traffic, tally))
        if (in->one_offset && rule.offset == QT_OFFSET_AFTER && t.bits <= 8) {
            Packer p = offset_packer(out, t.bits, lowest, highest, (i32)in->offset[0]);
            IF_RULE(0, QT_OFFSET_AFTER, PACK(true))
            IF_RULE(1, QT_OFFSET_AFTER, PACK(true))
        } else {
            Packer p = packer(out, t.bits, lowest, highest);
            WITH_RULE(PACK(false))
        }
        if (done) return;
    }
#endif
    i32 codes[STRIP] ALIGNED;
    quantize_strip(codes, in, t, rule, traffic, tally);
    store_codes(out, t.bits, codes, in->n);
}

/* Tallies the error in float32. False, with nothing tallied, if a value is not finite or the
 * squares are too near either end of float32's range. */
QT_INLINE bool measure_quickly(const i32 *codes, qt_type t, Operands in, FORM, qt_call *tally) {
    Floats signals = {0}, noises = {0};
    Ints largest = {0};
    EACH_VECTOR(in.n) {
        Floats x = load_values(in.x.data, X, at), errors = x - restore(codes, t, in, SHIFTED, at);
        signals += x * x;
        noises += errors * errors;
        largest = keep_largest(largest, errors);
    }
    float signal = 0, noise = 0;
    for (int lane = 0; lane < LANES; lane++) signal += signals[lane], noise += noises[lane];
    if (!(signal > 0x1p-100f && noise > 0x1p-100f && signal + noise <= QT_FLOAT_MAX)) return false;
    tally->signal += signal;
    tally->noise += noise;
    tally->max_error = MAX(tally->max_error, qt_float(max_lanes(largest)));
    return true;
}

QT_INLINE void measure(const i32 *codes, qt_type t, Operands in, FORM, qt_call *tally) {
    if (in.n % LANES == 0 && measure_quickly(codes, t, in, X, SHIFTED, tally)) return;
    double signals[LANES] = {0}, noises[LANES] = {0};
    Ints largest = {0};
    EACH_VECTOR(in.n) {
        Floats values = load_values(in.x.data, X, at);
        Ints finite = values - values == 0;
        LANES_OF(x, (Floats)((Ints)values & finite));
        LANES_OF(error, (Floats)((Ints)(values - restore(codes, t, in, SHIFTED, at)) & finite));
        EACH_LANE {
            signals[lane] += (double)x[lane] * x[lane];
            noises[lane] += (double)error[lane] * error[lane];
        }
        largest = keep_largest(largest, *(Floats *)error);
    }
    for (int lane = 0; lane < LANES; lane++)
        tally->signal += signals[lane], tally->noise += noises[lane];
    tally->max_error = MAX(tally->max_error, qt_float(max_lanes(largest)));
}

static void measure_strip(const i32 *codes, qt_type t, const Operands *in, qt_call *tally) {
    WITH_CODES(t, WITH_OPERANDS(in, measure(codes, T, *in, X, SHIFTED, tally)))
}

void parameters_start(Parameters *p, const qt_op *op, const void *scale, qt_type scale_type,
                      float global_scale, const void *offset, qt_type offset_type) {
    bool reciprocal = op->rule.reciprocal && op->target.kind != QT_FLOAT;
    parameter_stored(&p->scale, scale, scale_type, global_scale, false);
    parameter_stored(&p->factor, scale, scale_type, global_scale, reciprocal);
    parameter_offsets(&p->offset, op, offset, offset_type);
}

Operands load_operands(float *strip, const qt_op *op, const qt_call *call, const Walk *walk,
                       Parameters *p, bool wanted) {
    const any_float *factor = spread(&p->factor, walk);
    const any_float *scale = wanted && p->factor.reciprocal ? spread(&p->scale, walk) : factor;
    Values x = load_source(strip, op, call, walk->index, walk->n, op->target.bits == 32);
    bool one_offset = !p->offset.stored || walk->shift == EVERY_VALUE;
    return (Operands){x, scale, factor, spread(&p->offset, walk), walk->n, walk->shift, one_offset};
}

void quantize_walk(Output *output, Walk *walk, Parameters *p, i64 further) {
    const qt_op *op = output->op;
    qt_call *call = output->call;
    float strip[STRIP] ALIGNED;
    i32 codes[STRIP] ALIGNED;
    while (walk_next(walk)) {
        Operands in = load_operands(strip, op, call, walk, p, op->stats);
        void *out = output_next(output, walk->index, in.n);
        Traffic traffic = traffic_at(output, walk->index, further);
        if (op->stats) {
            quantize_strip(codes, &in, op->target, op->rule, traffic, call);
            store_codes(out, op->target.bits, codes, in.n);
            measure_strip(codes, op->target, &in, call);
        } else {
            quantize_into(out, &in, op->target, op->rule, traffic, call);
        }
    }
}

i32 quantize_chunk(const qt_op *op, qt_call *call) {
    Walk walk;
    Parameters p;
    walk_start(&walk, op, call->start, 0, call->count);
    parameters_start(&p, op, call->scale, op->scale_type, global_scale_of(op, op->target),
                     call->offset, op->offset_type);
    Output output;
    output_start(&output, op, call);
    quantize_walk(&output, &walk, &p, 0);
    output_finish(&output);
    return 0;
}
