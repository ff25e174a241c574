/* The output stage VARIANT on a vector of accumulators. Each column is a block of the grid. */

#define WORD ((qt_type){QT_INT, 32})

typedef struct {
    int offset, lowest, highest;
} Limits;
typedef struct {
    Vector bias, multiplier, shift;
} Columns;

QT_INLINE Columns load_columns(global const uchar *bias, global const uchar *multiplier,
                               global const uchar *shift, Grid grid, uint start, uint count) {
    Columns columns;
    qt_type factor = {QT_INT, VARIANT == QT_STAGE_FLOAT64 ? 64 : 32};
    columns.bias = gather(bias, WORD, grid, start, count);
    columns.multiplier = gather(multiplier, factor, grid, start, count);
    columns.shift = gather(shift, WORD, grid, start, count);
    return columns;
}

QT_INLINE int stage_code(int accumulator, const Columns *columns, int k, Limits limits,
                         int *saturated) {
    int a = qt_wrapping_add(accumulator, gathered(&columns->bias, k, WORD)), code;
    int multiplier = gathered(&columns->multiplier, k, WORD);
    /* The mask tells the compiler that the work of a left shift can go. */
    int shift = gathered(&columns->shift, k, WORD) & (SHIFTS_LEFT ? -1 : 31);
    if (VARIANT == QT_STAGE_FLOAT || VARIANT == QT_STAGE_FLOAT_EVEN)
        code = qt_float_stage(a, as_float(multiplier), limits.offset, VARIANT);
#if HAS_FLOAT64
    else if (VARIANT == QT_STAGE_FLOAT64)
        code = qt_float64_stage(a, as_double(get_wide(&columns->multiplier, k)), limits.offset);
#endif
    else code = qt_integer_stage(a, multiplier, shift, limits.offset, VARIANT);
    int clamped = min(max(code, limits.lowest), limits.highest);
    *saturated = clamped != code;
    return clamped;
}
