/* The part of dequantize that cast shares. */
#ifndef QT_DEQUANTIZE_H
#define QT_DEQUANTIZE_H

#include "traffic.h"
#include "walk.h"

typedef struct {
    const void *data;
    const any_float *scale, *offset;
    i64 n;
    i32 shift;
} Codes;

/* Writes a strip of whole vectors straight to `out`, as a float type of 16 or 32 bits. False if it
 * has to be done again with care: a result is NaN or beyond that type, or a vector is partial. */
bool dequantize_quickly(void *out, const qt_op *op, const Codes *in, Traffic traffic);

#endif
