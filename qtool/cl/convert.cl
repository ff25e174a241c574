/* Narrow floats to float32 and back: NVIDIA's instructions where they equal arithmetic.h.
 * PTX is the device's compute capability times ten, or 0. */

/* The four elements that have instructions. Any other float of 8 bits takes the portable path. */
QT_INLINE int is_float16(qt_type t) {
    return qt_same_element(t, (qt_type){QT_FLOAT, 16, 5, QT_IEEE, 15});
}
QT_INLINE int is_bfloat16(qt_type t) {
    return qt_same_element(t, (qt_type){QT_FLOAT, 16, 8, QT_IEEE, 127});
}
QT_INLINE int is_e4m3fn(qt_type t) {
    return qt_same_element(t, (qt_type){QT_FLOAT, 8, 4, QT_NAN_ONLY, 7});
}
QT_INLINE int is_e5m2(qt_type t) {
    return qt_same_element(t, (qt_type){QT_FLOAT, 8, 5, QT_IEEE, 15});
}

QT_INLINE float widen(uint code, qt_type t) {
#if PTX >= 90
    ushort bits = is_e5m2(t) ? code << 8 : code; /* e5m2 is half a float16 */
    if (is_e4m3fn(t)) {
        uint pair;
        __asm__("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bits));
        bits = pair;
    }
    if (is_e4m3fn(t) || is_e5m2(t) || is_float16(t)) {
        float x;
        __asm__("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
#endif
    return qt_widen(code, t);
}

/* Whether `narrow_pair` serves this type. */
QT_INLINE int narrows_in_pairs(qt_type t) {
    return PTX >= 90 && (is_float16(t) || is_bfloat16(t) || is_e4m3fn(t) || is_e5m2(t));
}

/* The codes of two numbers, the first in the low bits. Overflow gives the largest finite value
 * in 8 bits, and infinity in 16. */
QT_INLINE uint narrow_pair(float first, float second, qt_type t) {
    uint halves = 0;
    ushort bytes = 0;
#if PTX >= 90
    if (is_float16(t))
        __asm__("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(halves) : "f"(first), "f"(second));
    if (is_bfloat16(t))
        __asm__("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(halves) : "f"(first), "f"(second));
    if (is_e4m3fn(t))
        __asm__("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(bytes) : "f"(first), "f"(second));
    if (is_e5m2(t))
        __asm__("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(bytes) : "f"(first), "f"(second));
#endif
    return t.bits == 16 ? halves : bytes;
}
