/* A run of SOURCE to CODES by RULE; with STATS, its errors too.
 *
 * Most runs are ordinary: no NaN, and nothing huge or tiny. They get the same codes as from
 * qt_quantize in half the instructions, which counts where a value moves only a few bytes. */

#define DIVIDES (!RULE.reciprocal || CODES.kind == QT_FLOAT)
#define SHARES_DIVISION (DIVIDES && ALONG_RUN == SAME_BLOCK)

/* x / s, where one true division serves the run. With a correctly rounded reciprocal, one
 * correction gives the correctly rounded quotient (Markstein), provided that the residual is
 * exact. For ordinary scales it is, unless the quotient is far too small for any code. */
QT_INLINE float shared_quotient(float x, float s) {
    float r = qt_divide(1.0f, s), q = x * r;
    return fma(-fma(q, s, -x), r, q);
}

/* The greatest magnitude that does not round beyond a small float's largest value. */
QT_INLINE float last_unsaturated(qt_type t) {
    uint midpoint = qt_bits(qt_highest(t)) + (1u << (22 - qt_mantissa_bits(t)));
    return qt_float(midpoint - (qt_highest_code(t) & 1));
}

/* The stored bits for a finite quotient or, if RULE does not divide, for x. */
QT_INLINE int ordinary_code(float x, float scale, float offset, int *saturated) {
    float factor = DIVIDES ? 1.0f : qt_factor(scale, RULE);
    if (CODES.kind == QT_FLOAT || CODES.bits == 32) {
        int code = qt_quantize(x, factor, offset, CODES, RULE, saturated);
        if (CODES.kind == QT_FLOAT) *saturated = fabs(x) > last_unsaturated(CODES);
        return code;
    }
    float code = qt_integer_code(x, factor, offset, RULE);
    float clamped = fmin(fmax(code, qt_lowest(CODES)), qt_highest(CODES));
    *saturated = clamped != code;
    return as_int(clamped + 0x1.8p23f); /* the sum's low bits are the integer's */
}

QT_INLINE Run quantize_run(const Run *in, const Parameters *parameters, Source source,
                           Encoding encoding, uint start, uint count, uint *counts, Errors *errors) {
    float x[RUN], scale[RUN], offset[RUN], scaled[RUN], size = 0.0f;
    UNROLLED(k, RUN) {
        x[k] = get_input(in, k, source);
        scale[k] = get_scale(parameters, k, encoding);
        offset[k] = get_offset(parameters, k, encoding);
        scaled[k] = SHARES_DIVISION ? shared_quotient(x[k], scale[k]) : DIVIDES ? qt_divide(x[k], scale[k]) : x[k];
        size += fabs(scaled[k]);
    }
    Run codes;
    int saturated;
    if (size < 0x1p40f && (!SHARES_DIVISION || (scale[0] > 0x1p-60f && scale[0] < 0x1p60f))) {
        UNROLLED(k, RUN) {
            put(&codes, k, ordinary_code(scaled[k], scale[k], offset[k], &saturated), CODES.bits);
            counts[SATURATED] += saturated & is_live(start, k, count);
        }
        if (narrows_in_pairs(CODES)) narrow_run(&codes, scaled, CODES);
    } else {
        UNROLLED(k, RUN) {
            float factor = DIVIDES ? scale[k] : qt_factor(scale[k], RULE);
            put(&codes, k, qt_quantize(x[k], factor, offset[k], CODES, RULE, &saturated), CODES.bits);
            counts[SATURATED] += saturated & is_live(start, k, count);
            counts[NANS] += isnan(x[k]) & is_live(start, k, count);
        }
    }
    if (STATS) {
        float error[RUN];
        UNROLLED(k, RUN) {
            float restored = qt_dequantize(get_float(&codes, k, CODES), scale[k], offset[k], 0);
            int counted = isfinite(x[k]) & is_live(start, k, count);
            error[k] = counted ? x[k] - restored : 0.0f;
            x[k] = counted ? x[k] : 0.0f;
        }
        add_run(&errors->signal, x);
        add_run(&errors->noise, error);
    }
    return codes;
}
