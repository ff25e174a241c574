/* The blocks of ggml's types: their fields, their bytes and their values, as in types/ggml/.
 * Both fast devices include this file, after their definitions of lanes. */

enum { GGML_BLOCK = 256, GGML_SUB_BLOCK = 32, GGML_SUB_BLOCKS = 16, GGML_WORDS = 80 }; /* at most */
enum { SIGNS_TOGETHER = 8 };
/* These two are `Kind` and `Spill` of types/ggml/record.py. */
enum { BYTES, CENTRED, WITH_MIN, K_WITH_MIN, THREE_BITS, SIX_BITS, UNEVEN, POWER_OF_TWO, GRID };
enum { CAPPED, INTO_MINS, INTO_LATER };
/* A code's level is the code plus `zero`, or is one of `levels`, or lies in `table`. */
enum { EVENLY_SPACED, SIXTEEN_LEVELS, IN_TABLE };

typedef struct {
    float first, step;
    i32 tries, absolute;
} Sweep;

/* Codes of 8 bits are signed if their levels are in two's complement, and all others unsigned. */
typedef union {
    Codes numbers[GGML_BLOCK + 2 * GGML_SUB_BLOCKS + GGML_BLOCK / SIGNS_TOGETHER + 2]; /* all */
    struct {
        Codes codes[GGML_BLOCK], sub_scales[GGML_SUB_BLOCKS], sub_mins[GGML_SUB_BLOCKS];
        Codes signs[GGML_BLOCK / SIGNS_TOGETHER];
        Bits scale, min; /* the bits of floats */
    };
} Block;

/* `count` numbers of a Block, `step` apart from its number `first` on, lie in bytes that are
 * `pitch` apart. `mask` is -1 for a byte that keeps its sign. */
typedef struct {
    i32 first, step, count, byte, pitch, bit, mask, shift, times;
} Run;

/* A record of types/ggml/. devices/ggml_type.py fills it in. */
typedef struct {
    i32 size, length, sub_block, together;
    i32 scale_bits, min_bits, sub_scale_bits, sign_bits; /* 0 if there is no such field */
    i32 top, sub_top;                                    /* the highest codes */
    i32 spacing, sub_spacing, zero, sub_zero;
    i32 method, spread, by_row, spill;
    Sweep sweep, weighted_sweep;
    i32 run_count;
    Run runs[32];
    float levels[16];
    u32 sub_levels[256]; /* the bits of floats */
    /* Each code's levels as bytes, in whole words. For a grid, its `halves` follow. */
    u32 table[8192];
} GgmlType;

#define EACH_NUMBER(run, number, byte) \
    for (u32 left = run.count, number = run.first, byte = run.byte; left; \
         left--, number += run.step, byte += run.pitch)

/* The block's bytes, as little-endian words. */
QT_INLINE void join(TABLE GgmlType *t, const Block *block, Bits *words) {
    for (i32 i = 0; 4 * i < t->length; i++) words[i] = bits_of(splat(0));
    for (i32 i = 0; i < t->run_count; i++) {
        Run run = t->runs[i];
        EACH_NUMBER(run, number, byte) {
            Bits part = (Bits)(block->numbers[number] >> run.shift & (run.mask & 255));
            words[byte / 4] |= part << (byte % 4 * 8 + run.bit);
        }
    }
}

QT_INLINE void split(TABLE GgmlType *t, const Bits *words, Block *block) {
    Codes none = to_codes(splat(0));
    block->scale = block->min = (Bits)none;
    for (i32 i = 0; i < t->size; i++) block->codes[i] = none;
    for (i32 s = 0; s * t->sub_block < t->size; s++)
        block->sub_scales[s] = block->sub_mins[s] = none;
    for (i32 i = 0; t->sign_bits && i < t->size / SIGNS_TOGETHER; i++) block->signs[i] = none;
    for (i32 i = 0; i < t->run_count; i++) {
        Run run = t->runs[i];
        EACH_NUMBER(run, number, byte) {
            Bits on_top = words[byte / 4] << (24 - byte % 4 * 8);
            if (run.times != 1) on_top = (on_top & 0xff000000u) * (u32)run.times;
            Codes found = (Codes)on_top >> (24 + run.bit);
            block->numbers[number] |= (Codes)((Bits)(found & run.mask) << run.shift);
        }
    }
}

/* The `together` levels of a code, from the table. */
QT_INLINE void levels_of(TABLE GgmlType *t, Codes code, i32 together, Reals *levels) {
    for (i32 at = 0; at < together; at += 4) {
        Bits word = gather(t->table + at / 4, code * ((together + 3) / 4));
        for (i32 k = 0; k < 4 && k < together; k++)
            levels[at + k] = to_reals((Codes)(word << (24 - 8 * k)) >> 24);
    }
}

/* Gives 8 levels their signs. If only 7 are stored, the last makes the negative ones even. */
QT_INLINE void apply_signs(TABLE GgmlType *t, Codes signs, Reals *levels) {
    Bits odd = bits_of(splat(0));
    for (i32 k = 0; k < SIGNS_TOGETHER; k++) {
        Bits sign = k < t->sign_bits ? (Bits)signs >> k << 31 : odd;
        levels[k] = with_bits(bits_of(levels[k]) ^ sign);
        odd ^= sign;
    }
}

QT_INLINE Reals sub_level(TABLE GgmlType *t, Codes code) {
    if (t->sub_spacing == EVENLY_SPACED) return to_reals(code + t->sub_zero);
    return with_bits(gather(t->sub_levels, code));
}

/* The values of sub-block `s`, which has `n`. */
QT_INLINE void restore(TABLE GgmlType *t, const Block *block, i32 s, i32 n, Reals *values) {
    Reals step = t->scale_bits ? with_bits(block->scale) : splat(1);
    if (t->scale_bits == 16) step = from_half(block->scale);
    Reals lift = t->min_bits ? -from_half(block->min) : splat(0);
    if (t->sub_scale_bits) {
        step *= sub_level(t, block->sub_scales[s]);
        if (t->min_bits) lift = -lift * sub_level(t, block->sub_mins[s]);
    }
    const Codes *codes = block->codes + s * n;
    i32 zero = t->zero;
    if (t->spacing == EVENLY_SPACED) {
        EACH_VALUE(i, n) values[i] = step * to_reals(codes[i] + zero) - lift;
    } else if (t->spacing == SIXTEEN_LEVELS) {
        EACH_VALUE(i, n) values[i] = step * item(t->levels, codes[i]);
    } else {
        Reals levels[GGML_SUB_BLOCK];
        for (i32 i = 0; i < n; i += t->together)
            levels_of(t, block->codes[(s * n + i) / t->together], t->together, levels + i);
        for (i32 i = 0; t->sign_bits && i < n; i += SIGNS_TOGETHER)
            apply_signs(t, block->signs[(s * n + i) / SIGNS_TOGETHER], levels + i);
        EACH_VALUE(i, n) values[i] = step * levels[i];
    }
}
