/* A table of all pairs of bytes. qtool/ops/look_up.py defines it. */
#include "strip.h"

/* `data` and `scale` hold the two operands. Gathers are no faster than these single loads. */
i32 look_up_chunk(const qt_op *op, qt_call *call) {
    const uint8_t *a = call->data, *b = call->scale, *table = call->table;
    uint8_t *restrict out = call->out;
    (void)op;
#pragma GCC unroll 8
    for (i64 i = 0, count = call->count; i < count; i++) out[i] = table[a[i] << 8 | b[i]];
    return 0;
}
