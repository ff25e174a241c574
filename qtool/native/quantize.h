/* The parts of quantize that calibration and cast share. */
#ifndef QT_QUANTIZE_H
#define QT_QUANTIZE_H

#include "walk.h"

/* A tile's input and parameters. `factor` is as qt_factor gives it. */
typedef struct { const any_float *x, *scale, *factor, *offset; i64 n; } Operands;

/* Writes the codes of a tile that is padded with NaN, and tallies `saturated` and `nans`. */
void quantize_tile(i32 *codes, const Operands *in, qt_type t, qt_rule rule, Ahead ahead, qt_call *tally);

/* Runs a statement in which RESTORED(i) is the value that `codes[i]` stands for. */
#define RESTORED(i) qt_dequantize(qt_code_value(codes[i], T), in->scale[i], in->offset[i], 0)
#define WITH_CODES(t, ...)                                                                         \
    if ((t).kind != QT_FLOAT) { const qt_type T = INT32; __VA_ARGS__; } else WITH_SMALL_FLOAT(t, __VA_ARGS__)

/* The parameters of a window of blocks. */
typedef struct { Parameter scale, factor, offset; } Parameters;

void parameters_start(Parameters *p, const qt_op *op, const void *scale, qt_type scale_type,
                      const void *offset, qt_type offset_type);

/* Loads the walk's current tile, with `scale` only if it is `wanted`. */
Operands load_operands(float *tile, const qt_op *op, const qt_call *call, const Walk *walk,
                       Parameters *p, bool wanted);

/* Quantizes the rest of a walk, and prefetches the input `lead` values ahead. */
void quantize_walk(const qt_op *op, qt_call *call, Walk *walk, Parameters *p, i64 lead);

#endif
