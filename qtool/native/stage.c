/* The output stage: accumulators to codes. */
#include "stage.h"

#include "pack.h"

typedef struct {
    const any_i32 *bias, *shift;
    const void *multiplier;
} Columns;

/* The codes of one vector, before the clamp. `rightward` says that no shift is negative. */
QT_INLINE void scale_vector(i32 *codes, const any_i32 *accumulators, Columns columns, i64 at,
                            i32 offset, i32 variant, bool rightward) {
    const any_i32 *shift = columns.shift, *multiplier = columns.multiplier;
    i32 a[LANES], nudge[LANES];
    EACH_LANE a[lane] = qt_wrapping_add(accumulators[i], columns.bias[i]);
    if (variant == QT_STAGE_FLOAT64) {
        EACH_LANE
            codes[lane] = qt_float64_stage(a[lane], ((const any_double *)multiplier)[i], offset);
    } else if (variant < QT_STAGE_FLOAT64) {
        EACH_LANE
            codes[lane] =
                qt_float_stage(a[lane], ((const any_float *)multiplier)[i], offset, variant);
    } else if (rightward) {
        EACH_LANE nudge[lane] = qt_fixed_point_nudge(shift[i], variant);
        *(Ints *)codes =
            multiply_high(*(Ints *)a, *(const Ints *)(multiplier + at), *(Ints *)nudge);
        EACH_LANE codes[lane] = qt_fixed_point_rest(codes[lane], shift[i], offset, variant);
    } else {
        EACH_LANE codes[lane] = qt_integer_stage(a[lane], multiplier[i], shift[i], offset, variant);
    }
}

/* Returns how many codes were clamped. */
QT_INLINE i64 stage_as(void *out, const qt_op *op, const any_i32 *accumulators, Columns columns,
                       i64 n, Traffic traffic, i32 variant, bool rightward) {
    i32 offset = op->stage_offset, lowest = op->lowest, highest = op->highest;
#ifdef PACKED
    if (can_pack(op->target, n)) {
        Packer p = packer(out, op->target.bits, lowest, highest);
        for (i64 first = 0; first < n; first += PACKED) {
            Ints four[4];
            UNROLLED for (i64 k = 0, at = first; k < 4; k++, at += LANES) {
                move_traffic(&traffic, at);
                i32 scaled[LANES];
                scale_vector(scaled, accumulators, columns, at, offset, variant, rightward);
                four[k] = *(Ints *)scaled;
            }
            pack(&p, first, four);
        }
        return count_clamped(&p, n);
    }
#endif
    i32 codes[STRIP] ALIGNED, saturated[LANES] = {0}, last[LANES] = {0};
    EACH_VECTOR(n) {
        move_traffic(&traffic, at);
        i32 scaled[LANES];
        scale_vector(scaled, accumulators, columns, at, offset, variant, rightward);
        EACH_LANE {
            i32 code = scaled[lane];
            i32 above = MAX(code, lowest), clamped = MIN(above, highest);
            codes[i] = clamped;
            last[lane] = clamped != code;
            saturated[lane] += last[lane];
        }
    }
    store_codes(out, op->target.bits, codes, n);
    /* The other lanes of the last vector are padding. */
    i32 used = (i32)((n - 1) % LANES) + 1, at = 0;
    EACH_LANE saturated[i] -= (i32)i < used ? 0 : last[i];
    return sum_lanes(saturated);
}

void stage_strip(void *out, const qt_op *op, qt_call *call, const any_i32 *accumulators, i64 index,
                 i64 n, Traffic traffic) {
    i64 length = op->stage_columns + STAGE_REPEAT,
        column = (call->start + index) % op->stage_columns;
    const any_i32 *table = call->table;
    i64 words = op->variant == QT_STAGE_FLOAT64 ? 2 : 1;
    Columns columns = {table + column, table + length + column,
                       table + 2 * length + words * column};
#define AS(variant, rightward) \
    stage_as(out, op, accumulators, columns, n, traffic, variant, rightward)
#define PLAIN(variant) \
    case variant: call->saturated += AS(variant, false); break;
#define FIXED_POINT(variant) \
    case variant: call->saturated += op->shift >= 0 ? AS(variant, true) : AS(variant, false); break;
    switch (op->variant) {
        PLAIN(QT_STAGE_FLOAT)
        PLAIN(QT_STAGE_FLOAT_EVEN)
        PLAIN(QT_STAGE_FLOAT64)
        FIXED_POINT(QT_STAGE_DOUBLE)
        FIXED_POINT(QT_STAGE_DOUBLE_UP)
        FIXED_POINT(QT_STAGE_SINGLE)
        PLAIN(QT_STAGE_INTEGER)
        PLAIN(QT_STAGE_INTEGER_AWAY)
    }
}

i32 stage_chunk(const qt_op *op, qt_call *call) {
    i32 strip[STRIP] ALIGNED;
    Output output;
    output_start(&output, op, call);
    for (i64 index = 0; index < call->count; index += STRIP) {
        i64 n = MIN(STRIP, call->count - index);
        const any_i32 *accumulators =
            load_integers(strip, address(call->data, op->source, index), op->source, n);
        void *out = output_next(&output, index, n);
        stage_strip(out, op, call, accumulators, index, n, traffic_at(&output, index, 0));
    }
    output_finish(&output);
    return 0;
}
