/* A run of SOURCE to CODES by RULE; with STATS, its errors too. */

/* x / s for a scale that a run shares, so that one true division serves it. With a correctly
 * rounded reciprocal, one correction gives the correctly rounded quotient (Markstein). That needs
 * an exact residual, so extreme scales are moved by a power of two, and x with them. Quotients
 * that are still inexact lie far beyond the largest code, or far below the smallest. */
QT_INLINE float shared_quotient(float x, float s) {
    float lift = s < 0x1p-40f ? 0x1p90f : s > 0x1p40f ? 0x1p-90f : 1.0f;
    x *= lift, s *= lift;
    float r = qt_divide(1.0f, s), q = x * r;
    return fabs(q) < 0x1p40f ? fma(-fma(q, s, -x), r, q) : q;
}

QT_INLINE Run quantize_run(const Run *in, const Parameters *parameters, Source source,
                           Encoding encoding, uint start, uint count, uint *counts, Errors *errors) {
    int divides = !RULE.reciprocal || CODES.kind == QT_FLOAT;
    float x[RUN], scale[RUN], offset[RUN], scaled[RUN];
    UNROLLED(k, RUN) {
        x[k] = get_input(in, k, source);
        scale[k] = get_scale(parameters, k, encoding);
        offset[k] = get_offset(parameters, k, encoding);
        scaled[k] = ALONG_RUN == SAME_BLOCK ? shared_quotient(x[k], scale[k]) : qt_divide(x[k], scale[k]);
    }
    Run codes;
    if (!narrow_run(&codes, scaled, CODES)) {
        UNROLLED(k, RUN) {
            int saturated;
            float factor = divides ? 1.0f : qt_factor(scale[k], RULE);
            int code = qt_quantize(divides ? scaled[k] : x[k], factor, offset[k], CODES, RULE, &saturated);
            put(&codes, k, code, CODES.bits);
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
