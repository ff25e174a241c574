/* The names of native/ggml_lanes.h, where a work-item is one lane and has one block. */

typedef float Reals;
typedef int Codes;
typedef uint Bits;
typedef int Mask;

#define TABLE constant
/* Intel's compiler vectorises a loop's float sum, which changes its order, unless it is told not
 * to. */
#define IN_ORDER(i, n) _Pragma("clang loop vectorize(disable)") for (int i = 0; i < (n); i++)
#if GPU /* unrolled, a sub-block's arrays are registers */
#define EACH_VALUE(i, n) UNROLLED(i, n)
#else
#define EACH_VALUE(i, n) _Pragma("nounroll") IN_ORDER(i, n)
#endif
#define EACH_OF_FEW(i, n) for (int i = 0; i < (n); i++)
#define bits_of(x) as_uint(x)
#define with_bits(x) as_float(x)
#define to_reals(x) ((float)(x))
#define to_codes(x) ((int)(x))
#define splat(x) ((float)(x))
#define choose(mask, a, b) ((mask) ? (a) : (b))
#define choose_codes choose
#define with_bits_of(mask, a, b) bitselect(b, a, (int)(mask))
#define any_lane(mask) (mask)
#define greater qt_max
#define lesser qt_min
#define lesser_codes min
#define item(table, index) (table)[index]
#define gather item
#if HAS_DIVISION
#define divide(a, b) ((a) / (b))
#define root sqrt
#else
/* float64 has over twice the bits, so rounding a second time does no harm. The powers of two keep a
 * compiler that knows this from going back to its inexact float32 instructions. */
#define divide(a, b) ((float)(2.0 * (a) / (b) * 0.5))
#define root(x) ((float)(sqrt(4.0 * (x)) * 0.5))
#endif

#define FLOAT16 ((qt_type){QT_FLOAT, 16, 5, QT_IEEE, 15})

/* A NaN counts as the one that CPUs make: that of a GPU has another mantissa. */
QT_INLINE float with_mantissa(float x, float like) {
    return as_float(bitselect(as_uint(like), x == x ? as_uint(x) : QT_NAN_BITS, 0x7fffffu));
}

QT_INLINE uint to_half(float x) {
    int overflowed;
    return qt_cast_float(x, FLOAT16, 1, 0, &overflowed);
}
QT_INLINE float from_half(uint code) { return widen(code, FLOAT16); }
