/* One accumulator's way through any output stage, which is known only as the kernel runs. */

typedef struct {
    int variant; /* or -1 for no stage */
    int offset, lowest, highest, bits, columns, first_column;
} Stage;

#define RESULT_ARGUMENTS \
    uint count, Stage stage, global const long *bias, global const int *multiplier, \
        global const int *shift, global uchar *out, global uint *totals
#define RESULT_NAMES count, stage, bias, multiplier, shift, out, totals

QT_INLINE long staged(long sum, int wide, uint column, RESULT_ARGUMENTS) {
    int m = multiplier[column], n = shift[column], z = stage.offset;
    int a = qt_wrapping_add((int)sum, (int)bias[column]);
#if HAS_FLOAT64
    if (stage.variant == QT_STAGE_FLOAT64) {
        double real = ((global const double *)multiplier)[column];
        return wide ? qt_wide_float64_stage(sum, bias[column], real, z)
                    : qt_float64_stage(a, real, z);
    }
#endif
    if (wide) return qt_wide_stage(sum, bias[column], m, n, z);
    if (stage.variant < QT_STAGE_FLOAT64) return qt_float_stage(a, as_float(m), z, stage.variant);
    return qt_integer_stage(a, m, n, z, stage.variant);
}

/* Returns whether the result was clamped. */
QT_INLINE uint store_result(long sum, int wide, uint index, RESULT_ARGUMENTS) {
    long code = sum, result = sum;
    if (stage.variant >= 0) {
        code = staged(sum, wide, (index + stage.first_column) % stage.columns, RESULT_NAMES);
        result = min(max(code, (long)stage.lowest), (long)stage.highest);
    }
    if (stage.bits == 8) out[index] = (uchar)result;
    else if (stage.bits == 16) ((global ushort *)out)[index] = (ushort)result;
    else if (stage.bits == 32) ((global uint *)out)[index] = (uint)result;
    else ((global long *)out)[index] = result;
    return result != code;
}
