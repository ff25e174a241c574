/* dequantize. */
#include "dequantize.h"

QT_INLINE void dequantize_vector(float *values, Codes in, qt_type t, bool SHIFTED, i32 distribute,
                                 i64 at) {
    LANES_OF(code, load_values(in.data, t, at));
    LANES_OF(scale, SPREAD(in.scale, in.shift));
    LANES_OF(offset, SPREAD(in.offset, in.shift));
    if (distribute) {
        EACH(LANES) values[i] = qt_dequantize(code[i], scale[i], offset[i], 1);
    } else {
        EACH(LANES) values[i] = qt_dequantize(code[i], scale[i], offset[i], 0);
    }
}

QT_INLINE bool dequantize_as(Out out, qt_type target, Codes in, qt_type t, bool SHIFTED,
                             i32 distribute, Ahead ahead) {
    Ints largest = {0};
    EACH_VECTOR(in.n) {
        float values[LANES];
        prefetch(&ahead);
        dequantize_vector(values, in, t, SHIFTED, distribute, at);
        largest = keep_largest(largest, values);
        store_values(out.data, target, at, values, out.past_cache);
    }
    return max_lanes(largest) <= magnitude_bits(qt_highest(target));
}

static bool dequantize_from(Out out, qt_type target, const Codes *in, qt_type t, Ahead ahead) {
#define AS return dequantize_as(out, TARGET, *in, T, SHIFTED, 0, ahead)
    WITH_WIDE_FLOAT(target, TARGET, WITH_SHIFT(in->shift, IF_COMMON_TYPE(t, AS){}))
    /* A rarer type has no loop of its own: it is widened first. */
    float strip[STRIP] ALIGNED;
    Codes wide = *in;
    wide.data = load_floats(strip, in->data, t, in->n, 0);
    return dequantize_from(out, target, &wide, FLOAT32, ahead);
}

bool dequantize_quickly(Out out, const qt_op *op, const Codes *in, Ahead ahead) {
    if (in->n % LANES) return false;
    if (!op->distribute) return dequantize_from(out, op->target, in, op->source, ahead);
#define DISTRIBUTED return dequantize_as(out, TARGET, *in, T, true, 1, ahead)
    if (in->shift) { WITH_WIDE_FLOAT(op->target, TARGET, IF_INTEGER(op->source, DISTRIBUTED){}) }
    return false;
}

/* Returns how many values overflowed. */
static i64 dequantize_with_care(Out out, const qt_op *op, Codes in) {
    float strip[STRIP] ALIGNED, values[STRIP] ALIGNED;
    const any_float *codes = in.data = load_floats(strip, in.data, op->source, in.n, 0);
    EACH_VECTOR(in.n) dequantize_vector(values + at, in, FLOAT32, in.shift, op->distribute, at);
    for (i64 i = in.n; i % LANES; i++) values[i] = 0;
    i32 infinite = 0; /* a product may overflow float32 itself, before it is narrowed */
    EACH(in.n) infinite += (qt_abs(values[i]) == INFINITY) & (qt_abs(codes[i]) != INFINITY);
    return infinite + store_floats(out, op->target, values, in.n, true, false);
}

i32 dequantize_chunk(const qt_op *op, qt_call *call) {
    Walk walk;
    Parameter scales, offsets;
    walk_start(&walk, op, call->start, 0, call->count);
    parameter_stored(&scales, call->scale, op->scale_type, global_scale_of(op, op->source), false);
    parameter_offsets(&offsets, op, call->offset, op->offset_type);
    while (walk_next(&walk)) {
        const void *data = address(call->data, op->source, walk.index);
        Out out = output(op, call, walk.index, walk.n);
        Codes in = {data, spread(&scales, &walk), spread(&offsets, &walk), walk.n, walk.shift};
        if (!dequantize_quickly(out, op, &in, look_ahead(op, call, walk.index, LEAD)))
            call->saturated += dequantize_with_care(out, op, in);
    }
    return 0;
}
