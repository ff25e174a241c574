/* The output stage for int64 accumulators. */
#include "stage.h"

#include "wide.h"

void wide_stage_strip(const qt_op *op, qt_call *call, const any_i64 *accumulators, i64 index,
                      i64 n) {
    i64 length = op->stage_columns + STAGE_REPEAT;
    i64 column = (call->start + index) % op->stage_columns;
    const any_i64 *bias = (const any_i64 *)call->table + column;
    const any_i32 *shift = (const any_i32 *)call->table + 2 * length + column;
    const any_i32 *multiplier = shift + length;
    i32 codes[STRIP] ALIGNED, offset = op->stage_offset;
    i64 lowest = op->lowest, highest = op->highest, saturated = 0;
    i64 scaled[STRIP] ALIGNED;
    if (op->variant == QT_STAGE_FLOAT64) {
        const any_double *real = (const any_double *)(shift - column + length) + column;
        EACH(n) scaled[i] = qt_wide_float64_stage(accumulators[i], bias[i], real[i], offset);
    } else {
        EACH(n)
            scaled[i] = qt_wide_stage(accumulators[i], bias[i], multiplier[i], shift[i], offset);
    }
    EACH(n) {
        i64 code = scaled[i], above = MAX(code, lowest), clamped = MIN(above, highest);
        codes[i] = (i32)clamped;
        saturated += clamped != code;
    }
    for (i64 i = n; i % LANES; i++) codes[i] = 0;
    store_codes(address(call->out, op->target, index), op->target.bits, codes, n);
    call->saturated += saturated;
}

i32 wide_stage_chunk(const qt_op *op, qt_call *call) {
    for (i64 index = 0; index < call->count; index += STRIP) {
        const any_i64 *accumulators = (const any_i64 *)call->data + index;
        wide_stage_strip(op, call, accumulators, index, MIN(STRIP, call->count - index));
    }
    return 0;
}
