/* Sums of squares in float32 that neither overflow nor vanish.
 *
 * A sum is kept in units of 4^e, where 2^e is near the largest magnitude that went into it. The
 * host adds the work-groups' sums in float64. */

typedef struct {
    float largest, sum;
} Squares;
typedef struct {
    Squares signal, noise;
} Errors;

/* 2^-e, with e limited so that this is a normal float. */
QT_INLINE float inverse_unit(float largest) {
    return qt_power(127 - clamp((int)(qt_bits(largest) >> 23), 1, 253));
}

/* The same sum, in the units of a magnitude that is at least as large. */
QT_INLINE float rescaled(Squares squares, float largest) {
    int steps = (int)(qt_bits(inverse_unit(largest)) >> 23) -
                (int)(qt_bits(inverse_unit(squares.largest)) >> 23);
    return squares.sum * qt_power(max(2 * steps, -126));
}

QT_INLINE void add_vector(Squares *squares, const float *x) {
    float largest = squares->largest;
    UNROLLED(k, WIDTH) largest = fmax(largest, fabs(x[k]));
    float sum = rescaled(*squares, largest), unit = inverse_unit(largest);
    UNROLLED(k, WIDTH) sum = fma(x[k] * unit, x[k] * unit, sum);
    squares->largest = largest, squares->sum = sum;
}

QT_INLINE Squares merged(Squares a, Squares b) {
    float largest = fmax(a.largest, b.largest);
    return (Squares){largest, rescaled(a, largest) + rescaled(b, largest)};
}

/* Write the whole work-group's errors to its place in `partials`. */
QT_INLINE void store_errors(global Errors *partials, local Errors *all, Errors errors) {
    uint item = get_local_id(0);
    all[item] = errors;
    for (uint apart = GROUP_SIZE / 2; apart; apart /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < apart) {
            all[item].signal = merged(all[item].signal, all[item + apart].signal);
            all[item].noise = merged(all[item].noise, all[item + apart].noise);
        }
    }
    if (item == 0) partials[get_group_id(0)] = all[0];
}
