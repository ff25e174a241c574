/* The library's interface. qtool/devices/cpu_vectorised_abi.py mirrors these structures. */
#ifndef QT_CORE_H
#define QT_CORE_H

#include "arithmetic.h"

#include <stdlib.h>

/* qt_allocate gives memory that starts on a cache line, or NULL. */
#ifdef _WIN32
#include <malloc.h>
#define QT_EXPORT __declspec(dllexport)
#define qt_allocate(bytes) _aligned_malloc(bytes, 64)
#define qt_free _aligned_free
#else
#define QT_EXPORT __attribute__((visibility("default")))
#define qt_allocate(bytes) aligned_alloc(64, ((bytes) + 63) / 64 * 64)
#define qt_free free
#endif

/* The routines. Each op has one, and those with weights also one that packs them. */
enum {
    QT_CAST,
    QT_QUANTIZE,
    QT_DEQUANTIZE,
    QT_RANGES,
    QT_COSTS,
    QT_HISTOGRAM,
    QT_STAGE,
    QT_PACK,
    QT_PRODUCT,
    QT_GGML_ENCODE,
    QT_GGML_DECODE,
    QT_WIDE_STAGE,
    QT_PACK_FILTERS,
    QT_CONVOLVE,
    QT_GRID_TILE,
    QT_ROUND_TILE,
    QT_LOOK_UP
};

/* Packed B takes K x N bytes, with K rounded up to a multiple of the first, plus the second. */
enum { QT_PACKED_DEPTH = 4, QT_PACKED_SPARE = 256 };

/* An op's frozen parameters; qtool/ops/ says what they mean. Each op sets those that it has.
 * Real numbers come as float64, since narrowing a denormal depends on the caller's flush mode. */
typedef struct {
    qt_type source, target, scale_type, offset_type;
    qt_rule rule;
    i32 wrap, as_onnx, distribute, stats, candidates, signed_scales;
    i32 variant, stage_offset, lowest, highest;
    i32 shift; /* a histogram's; for a stage, the least of its shifts */
    u32 prefixes[2];
    i32 a_offset, b_transposed;
    i64 shape[3], block[3];
    i64 stage_columns, depth, columns;
    double source_scale, source_offset, offset, global_scale;
} qt_op;

/* A convolution's shape; `Axis` and `Convolution` in qtool/ops/ say what the fields mean. */
typedef struct {
    i64 inputs, outputs, taps, stride, dilation, before, spacing;
} qt_axis;
typedef struct {
    qt_axis down, across;
    i64 filters, groups, depth, offset, padding, accumulator_bits;
} qt_convolution;

/* One chunk, and its tally. Buffers need no alignment. `scale` and `offset` are the chunk's
 * parameters: given, chosen or candidates. Each routine says what it takes in `table`. */
typedef struct {
    i64 start, count;
    const void *data;
    void *out, *scale, *offset;
    const void *table, *packed;
    i64 saturated, nans, unfit, subnormal;
    double signal, noise, max_error, output_signal, output_noise;
} qt_call;

/* Calls one routine. Returns 0, or -1 if memory ran out. */
QT_EXPORT i32 qt_execute(i32 routine, const qt_op *op, qt_call *call);

/* Whether this CPU runs the named build. Only the first build of an architecture is safe to ask. */
QT_EXPORT i32 qt_supports(const char *isa);

/* A call of this many values writes past the cache. It suits the CPU, unless a test sets it. */
QT_EXPORT extern i64 qt_streamed_from;

/* Whether memory is moved as AMD's cores like it: fetched in order, and even narrow outputs sent
 * past the cache. A test may set this too. */
QT_EXPORT extern i64 qt_in_order;

typedef i32 qt_routine(const qt_op *op, qt_call *call);
qt_routine cast_chunk, quantize_chunk, fit_chunk, dequantize_chunk, ranges_chunk, costs_chunk,
    histogram_chunk, stage_chunk, pack_chunk, product_chunk, wide_stage_chunk, pack_filters_chunk,
    convolve_chunk, ggml_encode_chunk, ggml_decode_chunk, grid_tile_chunk, round_tile_chunk,
    look_up_chunk;

#endif
