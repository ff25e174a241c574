/* The library's interface. qtool/devices/cpu_vectorised_abi.py mirrors these structures. */
#ifndef QT_CORE_H
#define QT_CORE_H

#include "arithmetic.h"

#define QT_EXPORT __attribute__((visibility("default")))

enum {
    QT_CAST,
    QT_QUANTIZE,
    QT_DEQUANTIZE,
    QT_RANGES,
    QT_COSTS,
    QT_HISTOGRAM,
    QT_STAGE,
    QT_PACKED_SIZE,
    QT_PACK,
    QT_PRODUCT
};

/* An op's frozen parameters; qtool/ops/ says what they mean. Each op sets those that it has.
 * Real numbers come as float64, since narrowing a denormal depends on the caller's flush mode. */
typedef struct {
    qt_type source, target, scale_type, offset_type;
    qt_rule rule;
    i32 wrap, as_onnx, distribute, stats, candidates;
    i32 variant, stage_offset, lowest, highest;
    i32 shift; /* a histogram's; for a stage, the least of its shifts */
    u32 prefixes[2];
    i32 a_offset, b_transposed;
    i64 shape[3], block[3];
    i64 stage_columns, depth, columns;
    double source_scale, source_offset, offset, global_scale;
} qt_op;

/* One chunk, and its tally. Buffers need no alignment. What `table` holds depends on the op. */
typedef struct {
    i64 start, count;
    const void *data;
    void *out, *scale, *offset;
    const void *table, *packed;
    i64 saturated, nans, unfit, subnormal;
    double signal, noise, max_error;
} qt_call;

/* Runs one kernel. Returns -1 if memory ran out; else 0, or for QT_PACKED_SIZE the size. */
QT_EXPORT i64 qt_run(i32 kernel, const qt_op *op, qt_call *call);

/* Whether this CPU runs the named build. Only the first build of an architecture is safe to ask. */
QT_EXPORT i32 qt_supports(const char *isa);

typedef i64 qt_kernel(const qt_op *op, qt_call *call);
qt_kernel run_cast, run_quantize, run_fit, run_dequantize, run_ranges, run_costs, run_histogram,
    run_stage, run_packed_size, run_pack, run_product;

#endif
