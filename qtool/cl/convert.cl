/* Narrow floats to float32 and back: NVIDIA's instructions where they equal arithmetic.h.
 * PTX is the device's compute capability times ten, or 0. */

QT_INLINE int is_half(qt_type t) { return t.kind == QT_FLOAT && t.bits == 16 && t.exponent_bits == 5; }
QT_INLINE int is_float8(qt_type t) { return t.kind == QT_FLOAT && t.bits == 8; }

QT_INLINE float widen(uint code, qt_type t) {
#if PTX >= 90
    ushort bits = t.exponent_bits == 5 && t.bits == 8 ? code << 8 : code; /* e5m2 is half a float16 */
    if (is_float8(t) && t.exponent_bits == 4) {
        uint pair;
        __asm__("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bits));
        bits = pair;
    }
    if (is_float8(t) || is_half(t)) {
        float x;
        __asm__("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
#endif
    return qt_widen(code, t);
}

/* Whether `narrow_pair` serves this type. */
QT_INLINE int narrows_in_pairs(qt_type t) {
    return PTX >= 90 && t.kind == QT_FLOAT && (t.bits == 8 || t.bits == 16);
}

/* The codes of two numbers, the first in the low bits. Overflow gives the largest finite value
 * in 8 bits, and infinity in 16. */
QT_INLINE uint narrow_pair(float first, float second, qt_type t) {
    uint halves = 0;
    ushort bytes = 0;
#if PTX >= 90
    if (t.bits == 16 && t.exponent_bits == 5)
        __asm__("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(halves) : "f"(first), "f"(second));
    if (t.bits == 16 && t.exponent_bits == 8)
        __asm__("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(halves) : "f"(first), "f"(second));
    if (t.bits == 8 && t.exponent_bits == 4)
        __asm__("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(bytes) : "f"(first), "f"(second));
    if (t.bits == 8 && t.exponent_bits == 5)
        __asm__("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(bytes) : "f"(first), "f"(second));
#endif
    return t.bits == 16 ? halves : bytes;
}
