/* dequantize. */
#include "dequantize.h"

QT_INLINE Floats dequantize_vector(Floats codes, Codes in, bool SHIFTED, i32 distribute, i64 at) {
    float values[LANES];
    LANES_OF(code, codes);
    LANES_OF(scale, SPREAD(in.scale, in.shift));
    LANES_OF(offset, SPREAD(in.offset, in.shift));
    if (distribute) {
        ALL_LANES values[i] = qt_dequantize(code[i], scale[i], offset[i], 1);
    } else {
        ALL_LANES values[i] = qt_dequantize(code[i], scale[i], offset[i], 0);
    }
    return *(Floats *)values;
}

QT_INLINE bool dequantize_as(void *out, qt_type target, Codes in, qt_type t, bool SHIFTED,
                             i32 distribute, Traffic traffic) {
    Ints largest = {0};
    EACH_VECTOR(in.n) {
        move_traffic(&traffic, at);
        Floats values = dequantize_vector(load_values(in.data, t, at), in, SHIFTED, distribute, at);
        largest = keep_largest(largest, values);
        store_values(out, target, at, values);
    }
    return max_lanes(largest) <= magnitude_bits(qt_highest(target));
}

static bool dequantize_from(void *out, qt_type target, const Codes *in, qt_type t,
                            Traffic traffic) {
#define AS return dequantize_as(out, TARGET, *in, T, SHIFTED, 0, traffic)
    WITH_WIDE_FLOAT(target, TARGET, WITH_SHIFT(in->shift, IF_COMMON_TYPE(t, AS){}))
    /* A rarer type has no loop of its own: it is widened first. */
    float strip[STRIP] ALIGNED;
    Codes wide = *in;
    wide.data = load_floats(strip, in->data, t, in->n, 0);
    return dequantize_from(out, target, &wide, FLOAT32, traffic);
}

bool dequantize_quickly(void *out, const qt_op *op, const Codes *in, Traffic traffic) {
    if (in->n % LANES) return false;
    if (!op->distribute) return dequantize_from(out, op->target, in, op->source, traffic);
#define DISTRIBUTED return dequantize_as(out, TARGET, *in, T, true, 1, traffic)
    if (in->shift) { WITH_WIDE_FLOAT(op->target, TARGET, IF_INTEGER(op->source, DISTRIBUTED){}) }
    return false;
}

#if LANES == 16
/* For codes of 4 bits, one vector holds all 16 results that a block can have, so each value is a
 * look-up. False if any of them, used or not, is NaN or beyond the type. */
QT_INLINE bool look_up_as(void *out, qt_type target, Codes in, Floats every_code, i32 distribute,
                          Traffic traffic) {
    const Words twice_lane = {EVERY_OTHER(0)};
    Ints largest = {0};
    for (i64 at = 0; at < in.n; at += 2 * LANES) {
        move_traffic(&traffic, at);
        Floats table = dequantize_vector(every_code, in, true, distribute, at);
        largest = keep_largest(largest, table);
        const any_u8 *bytes = address(in.data, UINT(4), at);
        if (target.bits == 32) {
            UNROLLED for (i64 k = 0; k < 2 * LANES; k += LANES) {
                Words codes = nibble_words(bytes + k / 2) >> 2 * twice_lane % 32;
                store_values(out, target, at + k, look_up(table, codes));
            }
        } else {
            /* A byte's codes go to the two halves of its lane, doubled, since they count halves. */
            Ints places = widen_8(u, (const void *)bytes) * (1 << 1 | 1 << 13) & 0x1e001e;
            *(Ints *)address(out, target, at) = (Ints)_mm512_permutexvar_epi16(
                (__m512i)places, (__m512i)narrow_lanes(table, target));
        }
    }
    return max_lanes(largest) <= magnitude_bits(qt_highest(target));
}
#endif

/* False where the look-up does not apply: it takes two vectors of one block at a time. */
static bool look_up_codes(void *out, const qt_op *op, const Codes *in, const float *every_code,
                          Traffic traffic) {
#if LANES == 16
#define LOOK_UP(distribute) \
    look_up_as(out, TARGET, *in, *(const Floats *)every_code, distribute, traffic)
    if (op->source.bits == 4 && in->shift >= 5 && in->n % 32 == 0) {
        WITH_WIDE_FLOAT(op->target, TARGET, return op->distribute ? LOOK_UP(1) : LOOK_UP(0))
    }
#endif
    (void)out, (void)op, (void)in, (void)every_code, (void)traffic;
    return false;
}

/* Returns how many values overflowed. */
static i64 dequantize_with_care(void *out, const qt_op *op, Codes in) {
    float strip[STRIP] ALIGNED, values[STRIP] ALIGNED;
    const any_float *codes = load_floats(strip, in.data, op->source, in.n, 0);
    EACH_VECTOR(in.n) {
        Floats vector = load_values(codes, FLOAT32, at);
        *(Floats *)(values + at) = dequantize_vector(vector, in, in.shift, op->distribute, at);
    }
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
    static const uint8_t NIBBLES[] = {0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe};
    float every_code[16] ALIGNED;
    if (op->source.bits == 4) load_floats(every_code, NIBBLES, op->source, 16, 0);
    Output output;
    output_start(&output, op, call);
    while (walk_next(&walk)) {
        const void *data = address(call->data, op->source, walk.index);
        void *out = output_next(&output, walk.index, walk.n);
        Codes in = {data, spread(&scales, &walk), spread(&offsets, &walk), walk.n, walk.shift};
        Traffic traffic = traffic_at(&output, walk.index, 0);
        if (!look_up_codes(out, op, &in, every_code, traffic) &&
            !dequantize_quickly(out, op, &in, traffic))
            call->saturated += dequantize_with_care(out, op, in);
    }
    output_finish(&output);
    return 0;
}
