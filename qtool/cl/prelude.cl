/* What arithmetic.h needs to know of this device. It comes first in every program. */
#pragma OPENCL FP_CONTRACT OFF

#if HAS_FLOAT64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#else
#define QT_NO_FLOAT64
#endif

#if !HAS_DIVISION
/* x / s, correctly rounded, on a device whose own division may be a few last places out. */
static float exact_divide(float x, float s) {
    int x_exponent, s_exponent;
    float a = frexp(x, &x_exponent), m = frexp(s, &s_exponent);
    if (a == 0.0f || m == 0.0f || !isfinite(a) || !isfinite(m)) return a / m;
    uint sign = (as_uint(x) ^ as_uint(s)) & 0x80000000u;
    a = fabs(a);
    m = fabs(m);

    /* One correction leaves q beside the quotient. Residuals are exact, so they pick the nearer. */
    float r = 1.0f / m, q = a * r;
    q = fma(fma(-q, m, a), r, q);
    float residual = fma(-q, m, a);
    float neighbour = as_float(as_int(q) + (residual > 0.0f ? 1 : -1));
    q = fabs(fma(-neighbour, m, a)) < fabs(residual) ? neighbour : q;
    residual = fma(-q, m, a);

    int exponent = (as_int(q) >> 23) + x_exponent - s_exponent;
    uint fraction = as_uint(q) & 0x7fffffu;
    if (exponent >= 255) return as_float(sign | 0x7f800000u);
    if (exponent >= 1) return as_float(sign | (uint)exponent << 23 | fraction);
    /* A subnormal is rounded a second time: one more bit says on which side the quotient lies. */
    uint wide = 2 * (fraction | 0x800000u) + (residual > 0.0f) - (residual < 0.0f);
    int dropped = min(2 - exponent, 27);
    return as_float(sign | (wide + (1u << (dropped - 1)) - 1 + (wide >> dropped & 1)) >> dropped);
}
#define qt_divide(a, b) ((b) == 1.0f ? (a) : exact_divide(a, b))
#endif
