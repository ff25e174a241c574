/* The arithmetic of one value, in the common subset of C and OpenCL C.
 *
 * Both fast devices include this file, and qtool/ops/ is its definition in NumPy. Each float
 * operation here is one IEEE float32 operation: build without contraction or fast-math.
 * Switches and formats are arguments, so that constants fold after inlining.
 *
 * An includer may first define qt_divide(a, b), where `/` is not correctly rounded, and
 * QT_NO_FLOAT64. */
#ifndef QT_ARITHMETIC_H
#define QT_ARITHMETIC_H

#ifdef __OPENCL_VERSION__
#pragma OPENCL FP_CONTRACT OFF
typedef int i32;
typedef uint u32;
typedef long i64;
typedef ulong u64;
#define QT_INLINE static inline __attribute__((always_inline))
#define qt_bits(x) as_uint(x)
#define qt_float(x) as_float((uint)(x))
#define qt_rint rint
#define qt_trunc trunc
#define qt_abs fabs
#define qt_copysign copysign
#define qt_fma fma
#else
#include <math.h>
#include <stdint.h>
typedef int32_t i32;
typedef uint32_t u32;
typedef int64_t i64;
typedef uint64_t u64;
#define QT_INLINE static inline __attribute__((always_inline))
QT_INLINE u32 qt_bits(float x) {
    return (union {
               float f;
               u32 u;
           }){.f = x}
        .u;
}
QT_INLINE float qt_float(u32 x) {
    return (union {
               u32 u;
               float f;
           }){.u = x}
        .f;
}
#define qt_abs fabsf
#define qt_copysign copysignf
#if defined(_WIN32) && !defined(__FMA__)
/* mingw-w64's fmaf rounds twice. Here the product is exact as a double, and the sum is rounded to
 * odd: if it is inexact, its last bit is set, so that the rounding to float is the right one. */
QT_INLINE float qt_fma(float a, float b, float c) {
    double product = (double)a * b;
    union {
        double value;
        i64 bits;
    } sum = {product + c};
    double part = sum.value - product, lost = (product - (sum.value - part)) + (c - part);
    if ((lost > 0 || lost < 0) && !(sum.bits & 1))
        sum.bits += (lost > 0) == (sum.value > 0) ? 1 : -1;
    return (float)sum.value;
}
#else
#define qt_fma fmaf
#endif
#if defined(__x86_64__) && !defined(__SSE4_1__)
/* There is no instruction for these. From 2^23 on, every float is whole. */
QT_INLINE float qt_rint(float x) {
    return fabsf(x) < 0x1p23f ? copysignf(fabsf(x) + 0x1p23f - 0x1p23f, x) : x;
}
QT_INLINE float qt_trunc(float x) { return fabsf(x) < 0x1p23f ? copysignf((float)(i32)x, x) : x; }
#else
#define qt_rint rintf
#define qt_trunc truncf
#endif
#endif

#ifndef qt_divide
#define qt_divide(a, b) ((a) / (b))
#endif

#define QT_FLOAT_MAX 0x1.fffffep127f
#define QT_INFINITY_BITS 0x7f800000u
#define QT_NAN_BITS 0x7fc00000u

/* Each list is in the order of its Literal in qtool/ops/, or of devices/kernel_type.py's list. */
enum { QT_HALF_EVEN, QT_HALF_AWAY, QT_TOWARD_ZERO };
enum { QT_OFFSET_AFTER, QT_OFFSET_BEFORE, QT_OFFSET_FUSED };
enum { QT_BOOL, QT_INT, QT_UINT, QT_FLOAT, QT_EXPONENT };
enum { QT_IEEE, QT_NAN_ONLY, QT_FINITE, QT_FNUZ };
enum { QT_RANGE, QT_POWER_OF_TWO, QT_TWO_LEVEL };
enum {
    QT_STAGE_FLOAT,
    QT_STAGE_FLOAT_EVEN,
    QT_STAGE_FLOAT64,
    QT_STAGE_DOUBLE,
    QT_STAGE_DOUBLE_UP,
    QT_STAGE_SINGLE,
    QT_STAGE_INTEGER,
    QT_STAGE_INTEGER_AWAY
};

/* A row of the type table. devices/kernel_type.py fills it in, and refuses what does not fit. */
typedef struct {
    i32 kind, bits;                    /* elements under 8 bits are packed, the first lowest */
    i32 exponent_bits, specials, bias; /* of a QT_FLOAT, as in types/element.py */
    i32 method, adds_zero;             /* of codes, as in types/scaling.py */
    i32 narrow;                        /* whether quantize leaves an integer's lowest code unused */
} qt_type;

/* Whether two types give the same bits the same value, however they are scaled. */
QT_INLINE i32 qt_same_element(qt_type a, qt_type b) {
    return a.kind == b.kind && a.bits == b.bits && a.exponent_bits == b.exponent_bits &&
           a.specials == b.specials && a.bias == b.bias;
}

/* As DType.is_float: with a sign and a mantissa, or an exponent alone. */
QT_INLINE i32 qt_is_float(qt_type t) { return t.kind == QT_FLOAT || t.kind == QT_EXPONENT; }
QT_INLINE i32 qt_has_global_scale(qt_type t) { return t.method == QT_TWO_LEVEL; }

/* A quantize rule. */
typedef struct {
    i32 reciprocal, offset, rounding;
} qt_rule;

/* A NaN in `a` gives `b`. */
QT_INLINE float qt_min(float a, float b) { return a < b ? a : b; }
QT_INLINE float qt_max(float a, float b) { return a > b ? a : b; }
QT_INLINE float qt_clamp(float x, float low, float high) { return qt_min(qt_max(x, low), high); }
QT_INLINE float qt_power(i32 exponent) { return qt_float((u32)(exponent + 127) << 23); }

QT_INLINE float qt_round(float x, i32 rounding) {
    if (rounding == QT_HALF_EVEN) return qt_rint(x);
    /* The float just below one half: adding 0.5 itself would carry 0.49999997 up to 1. */
    return qt_trunc(rounding == QT_HALF_AWAY ? x + qt_copysign(0x1.fffffep-2f, x) : x);
}

/* ---- Floats narrower than float32 ---- */

QT_INLINE i32 qt_mantissa_bits(qt_type t) { return t.bits - 1 - t.exponent_bits; }
QT_INLINE i32 qt_min_exponent(qt_type t) { return 1 - t.bias; }

/* The code of the largest finite value. Infinity, or else NaN, is the next one. */
QT_INLINE u32 qt_highest_code(qt_type t) {
    u32 all = (1u << (t.bits - 1)) - 1;
    return t.specials == QT_IEEE ? all - (1u << qt_mantissa_bits(t))
                                 : all - (t.specials == QT_NAN_ONLY);
}
QT_INLINE i32 qt_max_exponent(qt_type t) {
    return (i32)(qt_highest_code(t) >> qt_mantissa_bits(t)) - t.bias;
}

/* The code that is written for NaN. A type that has no NaN gets 0. */
QT_INLINE u32 qt_nan_code(qt_type t) {
    u32 quiet = t.specials == QT_IEEE ? (1u << qt_mantissa_bits(t)) >> 1 : 0;
    return t.specials == QT_FINITE ? 0 : qt_highest_code(t) + 1 + quiet;
}

/* The code of |x|, rounded to nearest even. Above qt_highest_code it means overflow (or NaN). */
QT_INLINE u32 qt_narrow_magnitude(float x, qt_type t) {
    i32 dropped = 23 - qt_mantissa_bits(t);
    u32 bits = qt_bits(x) & 0x7fffffffu;
    if (dropped == 0) return bits;
    /* The bias changes first: with no mantissa bits, the exponent decides which code is even. */
    u32 biased = bits - ((u32)(127 - t.bias) << 23);
    u32 normal = (biased + (1u << (dropped - 1)) - 1 + ((biased >> dropped) & 1)) >> dropped;
    if (t.exponent_bits == 8) return normal;
    /* Adding a float whose last place is the subnormals' spacing rounds to that spacing. */
    float anchor = qt_power(qt_min_exponent(t) + dropped);
    u32 subnormal = qt_bits(qt_float(bits) + anchor) - qt_bits(anchor);
    return (i32)bits < (i32)qt_bits(qt_power(qt_min_exponent(t))) ? subnormal : normal;
}

/* The code of a magnitude with the sign of x. An fnuz type has no -0: that code is its NaN. */
QT_INLINE u32 qt_with_sign(u32 magnitude, float x, qt_type t) {
    u32 code = magnitude | (qt_bits(x) >> 31) << (t.bits - 1);
    return ((t.specials == QT_FNUZ) & (magnitude == 0)) ? 0 : code;
}

/* The code of an x that is within the type's limits. */
QT_INLINE u32 qt_narrow(float x, qt_type t) {
    if (t.exponent_bits != 8 || t.bits == 32) return qt_with_sign(qt_narrow_magnitude(x, t), x, t);
    i32 dropped = 32 - t.bits; /* no carry reaches the sign */
    return (qt_bits(x) + (1u << (dropped - 1)) - 1 + ((qt_bits(x) >> dropped) & 1)) >> dropped;
}

/* The value of a code of a float type of 32 bits or fewer, or of a power-of-two scale. */
QT_INLINE float qt_widen(u32 code, qt_type t) {
    if (t.kind == QT_EXPONENT)
        return qt_float(code == 0 ? 0x00400000u : code == 255 ? QT_NAN_BITS : code << 23);
    if (t.exponent_bits == 8) return qt_float(code << (32 - t.bits));
    i32 mantissa_bits = qt_mantissa_bits(t);
    i32 magnitude = (i32)(code & ((1u << (t.bits - 1)) - 1)), highest = (i32)qt_highest_code(t);
    u32 bits = ((u32)magnitude << (23 - mantissa_bits)) + ((u32)(127 - t.bias) << 23);
    u32 subnormal = qt_bits((float)magnitude * qt_power(qt_min_exponent(t) - mantissa_bits));
    bits = magnitude < (1 << mantissa_bits) ? subnormal : bits;
    bits = magnitude > highest ? QT_NAN_BITS : bits;
    if (t.specials == QT_IEEE) bits = magnitude == highest + 1 ? QT_INFINITY_BITS : bits;
    if (t.specials == QT_FNUZ) bits = code == 1u << (t.bits - 1) ? QT_NAN_BITS : bits;
    return qt_float(bits | (code >> (t.bits - 1)) << 31);
}

/* The code of the power of two nearest to x, with ties up; or `as_onnx`, of the next one up. */
QT_INLINE u32 qt_cast_power_of_two(float x, i32 wrap, i32 as_onnx, i32 *saturated) {
    i32 bits = (i32)qt_bits(x); /* negative for a negative x, which is below the range */
    u32 rounded = ((u32)bits + (as_onnx ? 0x7fffffu : 0x400000u)) >> 23;
    /* The lowest power, 2^-127, is subnormal in float32. These bits are the first to give it, and
     * the first to give 2^-126. */
    i32 first = as_onnx ? 0x200001 : 0x300000, second = as_onnx ? 0x400001 : 0x600000;
    *saturated = (x == x) & ((bits < first) | (rounded > 254));
    u32 code = bits < second ? 0 : rounded > 254 ? 254 : rounded;
    return (x != x) | (*saturated & wrap) ? 255 : code;
}

/* The code of any x in a float type of 32 bits or fewer, as in ops/cast.py. *saturated is set to
 * whether it was out of range. The caller counts the NaNs that a QT_FINITE type loses. */
QT_INLINE u32 qt_cast_float(float x, qt_type t, i32 wrap, i32 as_onnx, i32 *saturated) {
    if (t.kind == QT_EXPONENT) return qt_cast_power_of_two(x, wrap, as_onnx, saturated);
    u32 highest = qt_highest_code(t), magnitude = qt_narrow_magnitude(x, t);
    i32 keeps_infinity = (t.specials == QT_IEEE) & !(as_onnx & (t.bits <= 8));
    i32 stays_infinite = keeps_infinity & ((qt_bits(x) & 0x7fffffffu) == QT_INFINITY_BITS);
    i32 over = (i32)magnitude > (i32)highest;
    *saturated = over & (x == x) & !stays_infinite;
    /* The code after the highest is infinity or NaN, unless every code is finite. */
    i32 wraps = wrap & (t.specials != QT_FINITE);
    u32 code = qt_with_sign(over ? highest + (u32)(wraps | stays_infinite) : magnitude, x, t);
    i32 drops_sign = wraps & (t.specials == QT_NAN_ONLY) & !as_onnx;
    return (x != x) | (over & drops_sign) ? qt_nan_code(t) : code;
}

/* The bits that a cast adds to the code of a NaN: under ONNX, that of an fnuz type keeps its sign.
 */
QT_INLINE u64 qt_nan_sign(qt_type source, qt_type target, i32 as_onnx) {
    i32 is_signed = target.specials == QT_IEEE || target.specials == QT_NAN_ONLY;
    return (u64)(as_onnx && source.specials == QT_FNUZ && is_signed) << (target.bits - 1);
}

/* ---- quantize and dequantize ---- */

/* The limits of a type of codes. Those of int32 round to -2^31 and 2^31. */
QT_INLINE float qt_highest(qt_type t) {
    if (t.kind == QT_FLOAT) return qt_widen(qt_highest_code(t), t);
    return (float)(0xffffffffu >> (32 - t.bits + (t.kind == QT_INT)));
}
QT_INLINE float qt_lowest(qt_type t) {
    if (t.kind == QT_FLOAT) return -qt_highest(t);
    return (t.kind == QT_INT ? -qt_power(t.bits - 1) : 0.0f) + (float)t.narrow;
}

/* What qt_scaled takes as `factor`: the scale, or its reciprocal, kept finite. */
QT_INLINE float qt_factor(float scale, qt_rule rule) {
    return rule.reciprocal ? qt_min(qt_divide(1.0f, scale), QT_FLOAT_MAX) : scale;
}

/* x in steps of the scale, before it is rounded. */
QT_INLINE float qt_scaled(float x, float factor, qt_rule rule) {
    return rule.reciprocal ? x * factor : qt_divide(x, factor);
}

/* The integer code of x before it is clamped; NaN for NaN. */
QT_INLINE float qt_integer_code(float x, float factor, float offset, qt_rule rule) {
    if (rule.offset == QT_OFFSET_FUSED) return qt_round(qt_fma(x, factor, offset), rule.rounding);
    float scaled = qt_scaled(x, factor, rule);
    if (rule.offset == QT_OFFSET_BEFORE) return qt_round(scaled + offset, rule.rounding);
    return qt_round(scaled, rule.rounding) + offset;
}

/* Whether a whole number is outside an integer type of 32 bits or fewer. */
QT_INLINE i32 qt_outside(float code, qt_type t) {
    /* The lowest code of a narrow int32 is no float32: it has rounded to the one below it. */
    i32 is_left_out = t.narrow & (code == -0x1p31f);
    return (code < qt_lowest(t)) | is_left_out | (code >= qt_power(t.bits - (t.kind == QT_INT)));
}

/* What is added to a quotient: 0.0 turns -0.0 into 0.0, and -0.0 changes nothing. */
QT_INLINE float qt_added_zero(qt_type t) { return t.adds_zero ? 0.0f : -0.0f; }

/* The code of a quotient in a small float type. *saturated is set to whether it was clamped. */
QT_INLINE i32 qt_float_code(float scaled, qt_type t, i32 *saturated) {
    i32 magnitude = (i32)qt_narrow_magnitude(scaled, t), highest = (i32)qt_highest_code(t);
    *saturated = magnitude > highest;
    return (i32)qt_with_sign((u32)(magnitude > highest ? highest : magnitude),
                             scaled + qt_added_zero(t), t);
}

/* The stored bits for x in a type of codes. *saturated is set to whether it was clamped. */
QT_INLINE i32 qt_quantize(float x, float factor, float offset, qt_type t, qt_rule rule,
                          i32 *saturated) {
    if (t.kind == QT_FLOAT)
        return qt_float_code(x != x ? 0.0f : qt_divide(x, factor), t, saturated);
    float code = qt_integer_code(x, factor, offset, rule);
    *saturated = qt_outside(code, t);
    code = x != x ? offset : code;
    if (t.bits < 32) return (i32)qt_clamp(code, qt_lowest(t), qt_highest(t));
    i32 inside = (i32)qt_clamp(code, -0x1p31f, 0x1.fffffep30f);
    return code >= 0x1p31f ? 0x7fffffff : inside + (t.narrow & (code <= -0x1p31f));
}

/* The value of a code; an integer one is already sign-extended. */
QT_INLINE float qt_code_value(i32 code, qt_type t) {
    return t.kind == QT_FLOAT ? qt_widen((u32)code, t) : (float)code;
}

QT_INLINE float qt_dequantize(float code, float scale, float offset, i32 distribute) {
    return distribute ? code * scale + (0.0f - offset) * scale : (code - offset) * scale;
}

/* ---- Casts of wide types ---- */

QT_INLINE u64 qt_highest_integer(qt_type t) {
    return ~(u64)0 >> (64 - t.bits + (t.kind == QT_INT));
}
QT_INLINE i64 qt_lowest_integer(qt_type t) {
    return t.kind == QT_INT ? ~(i64)qt_highest_integer(t) : 0;
}

#ifndef QT_NO_FLOAT64
QT_INLINE double qt_round_float64(double x, i32 rounding) {
    if (rounding == QT_HALF_EVEN) return rint(x);
    return trunc(rounding == QT_HALF_AWAY ? x + copysign(0x1.fffffffffffffp-2, x) : x);
}

/* The bits of x in an integer type; NaN gives 0. *saturated is set to whether it was clamped. */
QT_INLINE i64 qt_float64_to_integer(double x, qt_type t, i32 rounding, i32 *saturated) {
    /* The highest value of a 64-bit type is no float64, but the one after it is. */
    double whole = qt_round_float64(x, rounding),
           beyond = (double)(qt_highest_integer(t) / 2 + 1) * 2;
    i32 low = whole < (double)qt_lowest_integer(t), high = whole >= beyond;
    double inside = (low | high | (x != x)) ? 0.0 : whole;
    i64 bits = (i64)(inside >= 0x1p63 ? inside - 0x1p64 : inside);
    *saturated = low | high;
    return low ? qt_lowest_integer(t) : high ? (i64)qt_highest_integer(t) : bits;
}

/* Rounding to odd cuts toward zero and sets the last bit if anything was lost. A second rounding,
 * to at least two bits fewer, then gives what a single one would. */
QT_INLINE float qt_float64_to_odd(double x) {
    float nearest = (float)x;
    u32 cut = qt_bits(nearest) - (u32)(fabs((double)nearest) > fabs(x));
    return qt_float(cut | (u32)((double)nearest != x));
}
QT_INLINE double qt_integer_to_odd(i64 x, i32 is_unsigned) {
    i64 odd = (x | ((x & 0x7ff) + 0x7ff)) & ~(i64)0x7ff;
    i32 is_exact = is_unsigned ? (u64)x >> 53 == 0 : ((u64)x + ((u64)1 << 53)) >> 54 == 0;
    x = is_exact ? x : odd;
    return is_unsigned ? (double)(u64)x : (double)x;
}
#endif

/* ---- Scales from the data ---- */

/* One candidate for a block: the scale's bits as stored, and what they stand for. */
typedef struct {
    u32 stored;
    float scale, offset;
    i32 subnormal, unfit;
} qt_fit;

/* The scale that stored bits stand for, for codes of the type t. */
QT_INLINE float qt_scale(u32 stored, qt_type t, qt_type scale_type, float global_scale) {
    float scale = qt_widen(stored, scale_type);
    return qt_has_global_scale(t) ? qt_divide(scale, global_scale) : scale;
}

/* What a fit derives from a type of codes. A loop over blocks works it out once. */
typedef struct {
    float lowest, highest;
    i32 max_exponent;
} qt_limits;

QT_INLINE qt_limits qt_limits_of(qt_type t) {
    qt_limits limits = {qt_lowest(t), qt_highest(t), t.kind == QT_FLOAT ? qt_max_exponent(t) : 0};
    return limits;
}

/* Parameters for the range [low, high], which includes 0, times `ratio`. A symmetric fit keeps
 * `offset`, and may be signed. ops/calibrate.py explains each method. */
QT_INLINE qt_fit qt_choose_within(float low, float high, float ratio, qt_type codes, qt_limits t,
                                  qt_type scale_type, i32 asymmetric, i32 is_signed, float offset,
                                  float global_scale) {
    i32 negative = is_signed & (high > 0.0f - low);
    qt_fit fit = {0, 0.0f, offset, 0, (low < -QT_FLOAT_MAX) | (high > QT_FLOAT_MAX)};
    low = qt_max(low * ratio, -QT_FLOAT_MAX);
    high = qt_min(high * ratio, QT_FLOAT_MAX);
    float largest = qt_max(high, 0.0f - low);
    if (codes.method == QT_POWER_OF_TWO) {
        i32 exponent = (i32)((qt_bits(largest) >> 23) & 255) - t.max_exponent;
        fit.stored = (u32)(exponent < 0 ? 0 : exponent);
    } else if (codes.method == QT_TWO_LEVEL) {
        u32 code = qt_narrow_magnitude(qt_divide(largest, t.highest) * global_scale, scale_type);
        fit.stored = code < 1                             ? 1
                     : code > qt_highest_code(scale_type) ? qt_highest_code(scale_type)
                                                          : code;
    } else {
        float width = asymmetric ? high - low : largest;
        float steps = is_signed ? offset - t.lowest : t.highest - (asymmetric ? t.lowest : offset);
        float wanted = qt_divide(width, steps);
        if (asymmetric && width > QT_FLOAT_MAX)
            wanted = qt_divide(high, steps) - qt_divide(low, steps);
        u32 code = qt_narrow_magnitude(wanted, scale_type), highest = qt_highest_code(scale_type);
        fit.subnormal = (wanted < qt_power(qt_min_exponent(scale_type))) & (width > 0.0f);
        code += (u32)(fit.subnormal & (qt_widen(code, scale_type) * steps < width));
        fit.unfit |= code > highest;
        fit.stored = width > 0.0f && code <= highest ? code : qt_narrow_magnitude(1.0f, scale_type);
        fit.stored |= (u32)negative << (scale_type.bits - 1);
    }
    fit.scale = qt_scale(fit.stored, codes, scale_type, global_scale);
    if (asymmetric) {
        float zero = qt_rint(t.lowest - qt_divide(low, fit.scale));
        fit.offset = qt_clamp(zero, t.lowest, t.highest);
    }
    return fit;
}

QT_INLINE qt_fit qt_choose(float low, float high, float ratio, qt_type t, qt_type scale_type,
                           i32 asymmetric, i32 is_signed, float offset, float global_scale) {
    return qt_choose_within(low, high, ratio, t, qt_limits_of(t), scale_type, asymmetric, is_signed,
                            offset, global_scale);
}

/* Errors are measured in this many parts of a scale: 128 to the widest step between codes. */
QT_INLINE float qt_error_parts(qt_type t) {
    return t.kind == QT_FLOAT ? qt_power(7 - qt_max_exponent(t) + qt_mantissa_bits(t)) : 128.0f;
}

/* The cost of getting `restored` for x. `first_scale` is min-max's, which is candidate 0. */
QT_INLINE u32 qt_error_cost(float x, float restored, float first_scale, float parts, i32 is_first) {
    float error = qt_divide((x != x ? 0.0f : x) - restored, first_scale) * parts;
    u32 cost = (u32)(i32)qt_min(error * error, 0x1.fffffep30f);
    return is_first ? cost : cost + (cost >> 19) + 2;
}

/* One value's share of a candidate's cost. */
QT_INLINE u32 qt_cost(float x, float scale, float offset, float first_scale, i32 is_first,
                      qt_type t, qt_rule rule) {
    i32 saturated;
    i32 code = qt_quantize(x, qt_factor(scale, rule), offset, t, rule, &saturated);
    float restored = qt_dequantize(qt_code_value(code, t), scale, offset, 0);
    return qt_error_cost(x, restored, first_scale, qt_error_parts(t), is_first);
}

/* An unsigned key that sorts as the floats do. */
QT_INLINE u32 qt_sort_key(float x) { return qt_bits(x) ^ (qt_bits(x) >> 31 ? ~0u : 0x80000000u); }

/* ---- Output stages ----
 * Each returns the code before the clamp to [lowest, highest], or any value beyond 16 bits on the
 * same side. `a` is the accumulator plus its bias. */

QT_INLINE i32 qt_wrapping_add(i32 a, i32 b) { return (i32)((u32)a + (u32)b); }
QT_INLINE i32 qt_limit(i32 x) { return x < -(1 << 30) ? -(1 << 30) : x > 1 << 30 ? 1 << 30 : x; }

/* x / 2^shift with ties up, or away from zero; shift is in [0, 31]. */
QT_INLINE i32 qt_rounding_shift(i32 x, i32 shift, i32 away) {
    if (!away) return (x >> shift) + (i32)(((u32)x << 1 >> shift) & 1);
    u32 mask = (1u << shift) - 1, nudge = (mask + 1 - (u32)((x < 0) & (shift > 0))) >> 1;
    return (x >> shift) + (i32)((((u32)x & mask) + nudge) >> shift);
}

QT_INLINE i32 qt_float_stage(i32 a, float multiplier, i32 offset, i32 variant) {
    float scaled = (float)a * multiplier;
    float code = variant == QT_STAGE_FLOAT ? qt_round(scaled + (float)offset, QT_HALF_AWAY)
                                           : qt_rint(scaled) + (float)offset;
    return (i32)qt_clamp(code, -0x1p30f, 0x1p30f);
}

#ifndef QT_NO_FLOAT64
QT_INLINE i32 qt_float64_stage(i32 a, double multiplier, i32 offset) {
    double scaled = (double)a * multiplier;
    scaled = scaled < -0x1p30 ? -0x1p30 : scaled > 0x1p30 ? 0x1p30 : scaled;
    return (i32)(scaled + copysign(0x1.fffffffffffffp-2, scaled)) + offset;
}
#endif

/* A fixed-point stage with a right shift is `(a * multiplier + nudge) >> 31`, then the rest. For
 * "single", shifting in two steps gives the same floor as one. */
QT_INLINE i32 qt_fixed_point_nudge(i32 shift, i32 variant) {
    return variant == QT_STAGE_SINGLE && shift > 0 ? 0 : 1 << 30;
}
QT_INLINE i32 qt_fixed_point_rest(i32 high, i32 shift, i32 offset, i32 variant) {
    return qt_limit(qt_rounding_shift(high, shift, variant == QT_STAGE_DOUBLE)) + offset;
}

QT_INLINE i32 qt_integer_stage(i32 a, i32 multiplier, i32 shift, i32 offset, i32 variant) {
    if (variant == QT_STAGE_INTEGER || variant == QT_STAGE_INTEGER_AWAY) {
        i32 product = (i32)((u32)qt_wrapping_add(a, offset) * (u32)multiplier);
        return variant == QT_STAGE_INTEGER ? product >> shift
                                           : qt_rounding_shift(product, shift, 1);
    }
    if (variant == QT_STAGE_SINGLE && shift < 0) {
        i64 code = ((i64)a * multiplier + ((i64)1 << (30 + shift))) >> (31 + shift);
        return (i32)(code < -(1 << 30) ? -(1 << 30) : code > 1 << 30 ? 1 << 30 : code) + offset;
    }
    i32 left = shift < 0 ? -shift : 0, shifted = (i32)((u32)a << left);
    shifted = shifted >> left == a ? shifted : (a >> 31) ^ 0x7fffffff;
    i32 high = (i32)(((i64)shifted * multiplier + qt_fixed_point_nudge(shift, variant)) >> 31);
    return qt_fixed_point_rest(high, shift < 0 ? 0 : shift, offset, variant);
}

#endif
