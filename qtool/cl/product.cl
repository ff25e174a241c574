/* What both product kernels share: their arguments, and the way from raw sums to the output.
 *
 * A is [M, K] and B is [N, K], padded to whole patches, with zeros along K. The kernels sum raw
 * products, since in wrapping int32
 *     sum((a - za) * (b - zb)) = sum(a * b) - zb * sum(a) - za * (sum(b) - K * zb).
 * Rows of the output are `pitch` values apart, a multiple of WIDTH. */

typedef struct {
    uint rows, columns, pitch, depth, padded_depth, a_offset;
} Problem;

#define PRODUCT_ARGUMENTS \
    global const uchar *a, global const uchar *b, Problem problem, global const uint *a_sums, \
        global const uchar *b_sums, global const uchar *b_offsets, Grid grid, \
        global const uchar *bias, global const uchar *multiplier, global const uchar *shift, \
        Limits limits, global uchar *out, global uint *totals

/* All that a vector of columns needs. A's offset is folded into the bias. */
typedef struct {
    Columns stage;
    Vector b_offsets;
} Epilogue;

QT_INLINE Epilogue load_epilogue(uint column, PRODUCT_ARGUMENTS) {
    Epilogue epilogue;
    Vector sums = load_vector(b_sums, column, 32);
    epilogue.b_offsets = load_vector(b_offsets, column, 32);
    if (STAGED) epilogue.stage = load_columns(bias, multiplier, shift, grid, column, problem.pitch);
    UNROLLED(k, WIDTH) {
        uint term = problem.a_offset * (sums.word[k] - problem.depth * epilogue.b_offsets.word[k]);
        epilogue.stage.bias.word[k] = (STAGED ? epilogue.stage.bias.word[k] : 0) - term;
    }
    return epilogue;
}

/* Finish and store the vector of raw sums at [row, column]. Returns how many were saturated. */
QT_INLINE uint finish(const uint *raw, uint row, uint column, const Epilogue *epilogue,
                      PRODUCT_ARGUMENTS) {
    if (row >= problem.rows) return 0;
    uint a_sum = B_HAS_OFFSET ? a_sums[row] : 0, clamped = 0;
    Vector result;
    UNROLLED(k, WIDTH) {
        uint sum = raw[k] - epilogue->b_offsets.word[k] * a_sum;
        int saturated = 0;
        sum = STAGED ? stage_code(sum, &epilogue->stage, k, limits, &saturated)
                     : sum + epilogue->stage.bias.word[k];
        put(&result, k, sum, TARGET.bits);
        clamped += saturated & is_live(column, k, problem.columns);
    }
    store_vector(out + (size_t)row * problem.pitch * (TARGET.bits / 8), column, &result,
                 TARGET.bits);
    return clamped;
}

#define PASS_ON \
    a, b, problem, a_sums, b_sums, b_offsets, grid, bias, multiplier, shift, limits, out, totals
