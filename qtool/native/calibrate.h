/* The reductions behind scales from the data. Each takes a walk through its remaining strips. */
#ifndef QT_CALIBRATE_H
#define QT_CALIBRATE_H

#include "quantize.h"

/* The range of each block. With `magnitude`, only the larger of -low and high is right. */
void find_ranges(any_float *low, any_float *high, const qt_op *op, const qt_call *call, Walk *walk,
                 bool magnitude);

/* The cost of one candidate for each block. All parameters are float32. The call's `packed` holds
 * the chunk's weights, if it has any, and they repeat after the op's `columns`. */
void find_costs(any_u64 *sums, const qt_op *op, const qt_call *call, Walk *walk, const void *scale,
                const void *offset, const void *first_scale, bool is_first);

#endif
