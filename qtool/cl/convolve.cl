/* Convolution, a result to each work-item; qtool/ops/convolution.py defines it. WIDE says that the
 * codes are int16. The shape and the stage are arguments, so that one program serves all layers.
 * The weights are [down, across, depth, filters]: neighbouring work-items read neighbours. */

typedef struct {
    int inputs, outputs, taps, stride, dilation, before, spacing;
} Axis;
typedef struct {
    Axis down, across;
    int filters, groups, depth, offset, padding, accumulator_bits;
} Convolution;

#if WIDE
typedef short Code;
typedef ulong Sum;
#else
typedef char Code;
typedef uint Sum;
#endif

/* The input that a tap of an output reads, or -1 for padding. */
QT_INLINE int input_of(Axis a, int output, int tap) {
    int place = output * a.stride + tap * a.dilation - a.before;
    if (a.spacing > 1) place = place % a.spacing ? -1 : place / a.spacing;
    return place < 0 || place >= a.inputs ? -1 : place;
}

QT_INLINE Sum window_sum(global const Code *images, global const short *weights, Convolution c,
                         uint index) {
    uint filter = index % c.filters, pixel = index / c.filters, row = pixel / c.across.outputs;
    size_t top = (size_t)(row / c.down.outputs) * c.down.inputs, channels = c.groups * c.depth;
    images += filter / (c.filters / c.groups) * c.depth;
    weights += filter;
    Sum sum = 0;
    for (int i = 0; i < c.down.taps; i++) {
        for (int j = 0; j < c.across.taps; j++) {
            int y = input_of(c.down, row % c.down.outputs, i);
            int x = input_of(c.across, pixel % c.across.outputs, j), inside = y >= 0 && x >= 0;
            if (inside || c.padding != c.offset) {
                size_t at = inside ? ((top + y) * c.across.inputs + x) * channels : 0;
                for (int k = 0; k < c.depth; k++) {
                    int code = inside ? images[at + k] : c.padding;
                    sum += (Sum)((code - c.offset) * weights[(size_t)k * c.filters]);
                }
            }
            weights += (size_t)c.depth * c.filters;
        }
    }
    return sum;
}

KERNEL convolve(global const Code *images, global const short *weights, Convolution c,
                RESULT_ARGUMENTS) {
    local uint sums[COUNTERS];
    uint counts[COUNTERS] = {0}, index = get_global_id(0);
    if (index < count) {
        long sum = (long)window_sum(images, weights, c, index);
        counts[SATURATED] = store_result(sum, c.accumulator_bits == 64, index, RESULT_NAMES);
    }
    add_counts(totals, sums, counts);
}
