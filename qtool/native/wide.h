/* TFLite's output stage for int64 accumulators, in the common subset of C and OpenCL C.
 * `WideStage` in qtool/ops/gemm.py is its definition. It comes after arithmetic.h. */
#ifndef QT_WIDE_H
#define QT_WIDE_H

/* Each returns the code before the clamp to [lowest, highest]. */
QT_INLINE i64 qt_wide_stage(i64 accumulator, i64 bias, i32 multiplier, i32 shift, i32 offset) {
    i64 a = (i64)((u64)accumulator + (u64)bias), limit = (i64)1 << 47;
    a = a < -limit ? -limit : a < limit ? a : limit - 1;
    i64 cut = multiplier < 0x7fff0000 ? (multiplier + (1 << 15)) >> 16 : 0x7fff;
    return (((a * cut >> (14 + shift)) + 1) >> 1) + offset;
}

#ifndef QT_NO_FLOAT64
QT_INLINE i64 qt_wide_float64_stage(i64 accumulator, i64 bias, double multiplier, i32 offset) {
    double scaled = (double)(i64)((u64)accumulator + (u64)bias) * multiplier;
    scaled = scaled < -0x1p30 ? -0x1p30 : scaled > 0x1p30 ? 0x1p30 : scaled;
    return (i32)(scaled + copysign(0x1.fffffffffffffp-2, scaled)) + offset;
}
#endif

#endif
