/* Python's Encoding. Its types are CODES, SCALE and, if ASYMMETRIC, OFFSET. */

typedef struct {
    float offset, global_scale;
} Encoding;
typedef struct {
    Vector scales, offsets;
} Parameters;

/* All VECTORS of this work-item, whose values have `bits` each, and their parameters. */
QT_INLINE void load_with_parameters(Vector *in, Parameters *parameters, global const uchar *data,
                                    int bits, global const uchar *scales,
                                    global const uchar *offsets, Grid grid, uint count) {
    UNROLLED(v, VECTORS) {
        uint start = load_start(v, count);
        in[v] = load_vector(data, start, bits);
        parameters[v].scales = gather(scales, SCALE, grid, start, count);
        if (ASYMMETRIC) parameters[v].offsets = gather(offsets, OFFSET, grid, start, count);
    }
}

QT_INLINE float get_scale(const Parameters *parameters, int k, Encoding encoding) {
    uint stored = gathered(&parameters->scales, k, SCALE);
    if (is_float16(SCALE)) return widen(stored, SCALE); /* these have no global scale */
    return qt_scale(stored, CODES, SCALE, encoding.global_scale);
}

QT_INLINE float get_offset(const Parameters *parameters, int k, Encoding encoding) {
    return ASYMMETRIC ? (float)gathered(&parameters->offsets, k, OFFSET) : encoding.offset;
}

QT_INLINE qt_fit choose(float low, float high, float ratio, Encoding encoding) {
    return qt_choose(low, high, ratio, CODES, SCALE, ASYMMETRIC, SIGNED_SCALES, encoding.offset,
                     encoding.global_scale);
}

QT_INLINE void store_fit(global uchar *scales, global uchar *offsets, uint block, qt_fit fit) {
    store_one(scales, block, fit.stored, SCALE.bits);
    if (ASYMMETRIC) store_one(offsets, block, (int)fit.offset, OFFSET.bits);
}
