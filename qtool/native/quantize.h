/* The parts of quantize that calibration and cast share. */
#ifndef QT_QUANTIZE_H
#define QT_QUANTIZE_H

#include "traffic.h"
#include "walk.h"

/* A strip's input and parameters. `factor` is as qt_factor gives it. */
typedef struct {
    Values x;
    const any_float *scale, *factor, *offset;
    i64 n;
    i32 shift;
    bool one_offset; /* whether all values have the same one */
} Operands;

/* Compiles a statement for each form that a strip can have, as two constants: X is the input's
 * type, and SHIFTED says whether the walk has a `shift`. FORM declares both as parameters. */
#define WITH_OPERANDS(in, ...) \
    WITH_WIDE_FLOAT((in)->x.type, X, WITH_SHIFT((in)->shift, __VA_ARGS__))
#define FORM const qt_type X, const bool SHIFTED

/* Writes the codes of a strip that is padded with NaN, and tallies `saturated` and `nans`. */
void quantize_strip(i32 *codes, const Operands *in, qt_type t, qt_rule rule, Traffic traffic,
                    qt_call *tally);

/* The same, and stores them. */
void quantize_into(void *out, const Operands *in, qt_type t, qt_rule rule, Traffic traffic,
                   qt_call *tally);

/* Compiles a statement with T as the type of codes in 32-bit lanes, where integers are all alike.
 */
#define WITH_CODES(t, ...) \
    if ((t).kind != QT_FLOAT) { \
        const qt_type T = INT(32); \
        __VA_ARGS__; \
    } else WITH_SMALL_FLOAT(t, __VA_ARGS__)

/* The values that a vector of codes stands for. */
QT_INLINE Floats restore(const i32 *codes, qt_type t, Operands in, bool SHIFTED, i64 at) {
    LANES_OF(scale, SPREAD(in.scale, in.shift));
    LANES_OF(offset, SPREAD(in.offset, in.shift));
    float values[LANES];
    EACH_LANE {
        values[lane] = qt_dequantize(qt_code_value(codes[i], t), scale[lane], offset[lane], 0);
    }
    return *(Floats *)values;
}

/* The parameters of a window of blocks. `factor` is the scale, or its reciprocal for some rules. */
typedef struct {
    Parameter scale, factor, offset;
} Parameters;

void parameters_start(Parameters *p, const qt_op *op, const void *scale, qt_type scale_type,
                      float global_scale, const void *offset, qt_type offset_type);

/* Loads the walk's current strip, with `scale` only if it is `wanted`. */
Operands load_operands(float *strip, const qt_op *op, const qt_call *call, const Walk *walk,
                       Parameters *p, bool wanted);

/* Quantizes the rest of a walk, with `further` as for traffic_at. */
void quantize_walk(Output *output, Walk *walk, Parameters *p, i64 further);

#endif
