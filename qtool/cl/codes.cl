/* A vector of SOURCE to CODES by RULE; with STATS, its errors too.
 *
 * Most vectors are ordinary: no NaN, and nothing huge or tiny. They get the same codes as from
 * qt_quantize in half the instructions, which counts where a value moves only a few bytes. */

#define DIVIDES (!RULE.reciprocal || CODES.kind == QT_FLOAT)
/* `corrected_quotient` may be inexact below 2^-60. That shows in a type with such small values,
 * and in one that adds zero, which tells -0 from the least negative quotient. */
#define NEEDS_TINY_QUOTIENTS (CODES.adds_zero || CODES.bias > 48)
#define BY_RECIPROCAL (DIVIDES && !NEEDS_TINY_QUOTIENTS && (ALONG_VECTOR == SAME_BLOCK || PTX))
/* Codes that the device's instructions make from the quotients, two at a time. */
#define IN_PAIRS (narrows_in_pairs(CODES) && !CODES.adds_zero)

/* 1 / s, good enough for `corrected_quotient`: correctly rounded, or on NVIDIA refined just as its
 * own exact division does it, less the branch for extreme operands. */
QT_INLINE float reciprocal(float s) {
#if PTX
    float r;
    __asm__("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(s));
    return fma(r, fma(-s, r, 1.0f), r);
#else
    return qt_divide(1.0f, s);
#endif
}

/* x / s. One correction gives the correctly rounded quotient (Markstein), provided that the
 * residual is exact. For ordinary scales it is, unless the quotient is too small for any code. */
QT_INLINE float corrected_quotient(float x, float s, float r) {
    float q = x * r;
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
        if (IN_PAIRS) *saturated = fabs(x) > last_unsaturated(CODES);
        return code;
    }
    float code = qt_integer_code(x, factor, offset, RULE);
    float clamped = fmin(fmax(code, qt_lowest(CODES)), qt_highest(CODES));
    *saturated = clamped != code;
    return as_int(clamped + 0x1.8p23f); /* the sum's low bits are the integer's */
}

QT_INLINE Vector quantize_vector(const Vector *in, const Parameters *parameters, Loading loading,
                                 Encoding encoding, uint start, uint count, uint *counts,
                                 Errors *errors) {
    float x[WIDTH], scale[WIDTH], offset[WIDTH], scaled[WIDTH], r = 0.0f, size = 0.0f;
    UNROLLED(k, WIDTH) {
        x[k] = get_input(in, k, loading);
        scale[k] = get_scale(parameters, k, encoding);
        offset[k] = get_offset(parameters, k, encoding);
        if (BY_RECIPROCAL) {
            r = k && ALONG_VECTOR == SAME_BLOCK ? r : reciprocal(scale[k]);
            scaled[k] = corrected_quotient(x[k], scale[k], r);
            if (!k || ALONG_VECTOR != SAME_BLOCK) size += fabs(scale[k] + r);
        } else {
            scaled[k] = DIVIDES ? qt_divide(x[k], scale[k]) : x[k];
        }
        size += fabs(scaled[k]);
    }
    Vector codes;
    int saturated;
    if (size < 0x1p40f) { /* false for NaN too */
        UNROLLED(k, WIDTH) {
            put(&codes, k, ordinary_code(scaled[k], scale[k], offset[k], &saturated), CODES.bits);
            counts[SATURATED] += saturated & is_live(start, k, count);
        }
        if (IN_PAIRS) narrow_vector(&codes, scaled, CODES);
    } else {
        UNROLLED(k, WIDTH) {
            float factor = DIVIDES ? scale[k] : qt_factor(scale[k], RULE);
            put(&codes, k, qt_quantize(x[k], factor, offset[k], CODES, RULE, &saturated),
                CODES.bits);
            counts[SATURATED] += saturated & is_live(start, k, count);
            counts[NANS] += isnan(x[k]) & is_live(start, k, count);
        }
    }
    if (STATS) {
        float error[WIDTH];
        UNROLLED(k, WIDTH) {
            float restored = qt_dequantize(get_float(&codes, k, CODES), scale[k], offset[k], 0);
            int counted = isfinite(x[k]) & is_live(start, k, count);
            error[k] = counted ? x[k] - restored : 0.0f;
            x[k] = counted ? x[k] : 0.0f;
        }
        add_vector(&errors->signal, x);
        add_vector(&errors->noise, error);
    }
    return codes;
}
