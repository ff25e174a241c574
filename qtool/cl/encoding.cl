/* Python's Encoding. Its types are CODES, SCALE and, if ASYMMETRIC, OFFSET. */

typedef struct {
    float offset, global_scale;
} Encoding;
typedef struct {
    Vector scales, offsets;
} Parameters;

QT_INLINE Parameters load_parameters(global const uchar *scales, global const uchar *offsets,
                                     Grid grid, uint start, uint count) {
    Parameters parameters;
    parameters.scales = gather(scales, SCALE, grid, start, count);
    if (ASYMMETRIC) parameters.offsets = gather(offsets, OFFSET, grid, start, count);
    return parameters;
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
