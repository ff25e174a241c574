/* A range that includes 0, as the bits of its two ends: each grows as an unsigned number does. */

QT_INLINE uint2 widened_range(uint2 range, const Vector *in, Loading loading, uint start,
                              uint count) {
#if HAS_DENORMALS
    float low = as_float(range.x), high = as_float(range.y);
    UNROLLED(k, WIDTH) {
        float x = is_live(start, k, count) ? get_input(in, k, loading) : 0.0f;
        low = fmin(low, x), high = fmax(high, x);
    }
    return (uint2)(low < 0.0f ? as_uint(low) : 0, high > 0.0f ? as_uint(high) : 0);
#else
    UNROLLED(k, WIDTH) {
        uint bits = is_live(start, k, count) ? as_uint(get_input(in, k, loading)) : 0;
        if (bits > 0x80000000u && bits <= (0x80000000u | QT_INFINITY_BITS))
            range.x = max(range.x, bits);
        if (bits <= QT_INFINITY_BITS) range.y = max(range.y, bits);
    }
    return range;
#endif
}
