/* Clamps, counts and stores integer codes of 4, 8 or 16 bits, four vectors at a time.
 *
 * x86's saturating packs bring narrower codes to 16 bits first, which halves the rest of the work.
 * A loop that ends here stores as it goes. PACKED is defined for AVX2 and AVX-512 only. */
#ifndef QT_PACK_H
#define QT_PACK_H

#include "strip.h"

#if LANES >= 8
#define PACKED (4 * LANES)

#if LANES == 16
#define X86(name) _mm512_##name
#define in_order(v) \
    X86(permutexvar_epi32)((Bits)(Ints){0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}, v)
#define low_bytes(v) (Shorts) _mm512_cvtepi16_epi8((Bits)(v))
typedef __m512i Bits;
#else
#define X86(name) _mm256_##name
#define in_order(v) X86(permutevar8x32_epi32)(v, (Bits)(Ints){0, 4, 1, 5, 2, 6, 3, 7})
#define low_bytes(v) \
    (Shorts) _mm_packus_epi16(_mm256_castsi256_si128((Bits)(v)), \
                              _mm256_extracti128_si256((Bits)(v), 1))
typedef __m256i Bits;
#endif
typedef int16_t Twins VECTOR(i32); /* the lanes of two vectors */

typedef struct {
    char *out;
    i32 bits;
    Bits lowest, highest, least; /* Ints for codes of 16 bits, and else Twins */
    Twins unchanged, offset;
} Packer;

QT_INLINE bool can_pack(qt_type t, i64 n) {
    return !qt_is_float(t) && t.bits >= 4 && t.bits <= 16 && n % PACKED == 0;
}

QT_INLINE Packer packer(void *out, i32 bits, i32 lowest, i32 highest) {
    if (bits == 16)
        return (Packer){out, 16, X86(set1_epi32)(lowest), X86(set1_epi32)(highest), {0}, {0}, {0}};
    return (Packer){out, bits, X86(set1_epi16)(lowest), X86(set1_epi16)(highest), {0}, {0}, {0}};
}

/* A packer of 4 or 8 bits that takes codes without their offset, which is a code too. */
QT_INLINE Packer offset_packer(void *out, i32 bits, i32 lowest, i32 highest, i32 offset) {
    Packer p = packer(out, bits, lowest - offset, highest - offset);
    p.offset += (int16_t)offset;
    return p;
}

/* The nearest integers, with ties to even. NaN and numbers beyond int32 give INT32_MIN. */
QT_INLINE Ints to_integers(const float *x) { return (Ints)X86(cvtps_epi32)(*(const Floats *)x); }

QT_INLINE Bits pack_two(Packer *p, const Ints *codes) {
    Bits twins = X86(packs_epi32)((Bits)codes[0], (Bits)codes[1]);
    Bits clamped = X86(min_epi16)(X86(max_epi16)(twins, p->lowest), p->highest);
    p->least = X86(min_epi16)(p->least, twins);
    p->unchanged -= (Twins)clamped == (Twins)twins;
    return (Bits)(((Twins)clamped + p->offset) & (int16_t)((1 << p->bits) - 1));
}

/* A saturating pack would hide which codes were beyond 16 bits, so these are clamped first. */
QT_INLINE Shorts pack_one(Packer *p, Ints codes) {
    Ints clamped = (Ints)X86(min_epi32)(X86(max_epi32)((Bits)codes, p->lowest), p->highest);
    p->least = X86(min_epi32)(p->least, (Bits)codes);
    p->unchanged = (Twins)((Ints)p->unchanged - (clamped == codes));
    return narrow_16(clamped & 0xffff);
}

/* Stores four vectors of codes as the values from `at` on. */
QT_INLINE void pack(Packer *p, i64 at, const Ints *codes) {
    if (p->bits == 16) {
        UNROLLED for (i64 k = 0; k < 4; k++, at += LANES) * (Shorts *)(p->out + 2 * at) =
            pack_one(p, codes[k]);
        return;
    }
    Twins pairs = (Twins)in_order(X86(packus_epi16)(pack_two(p, codes), pack_two(p, codes + 2)));
    if (p->bits == 8) {
        *(Twins *)(p->out + at) = pairs;
    } else { /* the first of each pair, plus 16 times the second */
        Bits bytes = X86(maddubs_epi16)((Bits)pairs, X86(set1_epi16)(16 << 8 | 1));
        *(Shorts *)(p->out + at / 2) = low_bytes(bytes);
    }
}

/* How many of the `n` codes that were packed lay outside the limits. */
QT_INLINE i64 count_clamped(const Packer *p, i64 n) {
    Ints both = ((Ints)p->unchanged & 0xffff) + ((Ints)p->unchanged >> 16);
    return n - sum_lanes((const i32 *)&both);
}

/* Whether a code may have been INT32_MIN. */
QT_INLINE bool saw_minimum(const Packer *p) {
    Ints found =
        p->bits == 16 ? (Ints)p->least == INT32_MIN : (Ints)((Twins)p->least == INT16_MIN) != 0;
    return sum_lanes((const i32 *)&found);
}

#endif
#endif
