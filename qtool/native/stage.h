/* The output stage, which the product shares. */
#ifndef QT_STAGE_H
#define QT_STAGE_H

#include "traffic.h"

/* A stage's `table` holds its biases, its shifts and then its multipliers. Each list repeats for
 * this many more items than there are columns, so that no strip has to wrap around. */
#define STAGE_REPEAT 2048
_Static_assert(STRIP <= STAGE_REPEAT, "a strip must fit into the repeated part");

/* Writes the codes of `n` accumulators, which are padded to whole vectors, from `index` on. */
void stage_strip(void *out, const qt_op *op, qt_call *call, const any_i32 *accumulators, i64 index,
                 i64 n, Traffic traffic);

/* The same for int64 accumulators, which need no padding. The table's biases are int64 too. */
void wide_stage_strip(const qt_op *op, qt_call *call, const any_i64 *accumulators, i64 index,
                      i64 n);

#endif
