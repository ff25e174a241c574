/* The blocks of ggml's types: their fields, their bytes and their values, as in types/ggml.py.
 * Both fast devices include this file, after their definitions of lanes. */

enum { GGML_BLOCK = 256, GGML_SUB_BLOCK = 32, GGML_SUB_BLOCKS = 16, GGML_WORDS = 64 }; /* at most */
/* These two are in the order of devices/ggml_type.py's lists. */
enum { BYTES, CENTRED, WITH_MIN, K_WITH_MIN, THREE_BITS, SIX_BITS, UNEVEN };
enum { CAPPED, INTO_MINS, INTO_LATER };

typedef struct {
    float first, step;
    i32 tries, absolute;
} Sweep;

/* `count` numbers, from `first` on in a Block's `numbers`. */
typedef struct {
    i32 first, count, byte, bit, bits, width, shift;
} Plane;

/* A row of types/ggml.py with its method of ops/ggml/blocks.py. devices/ggml_type.py fills it in.
 */
typedef struct {
    i32 size, length, sub_block, scale_byte, min_byte; /* `min_byte` is 0 if there is no min */
    i32 top, sub_top;                                  /* the highest codes */
    i32 zero, sub_zero; /* what the code 0 stands for, unless the levels are uneven */
    i32 method, spread, by_row, spill;
    Sweep plain, weighted;
    i32 plane_count;
    Plane planes[8];
} GgmlType;

/* Codes of 8 bits are signed, and all others unsigned. */
typedef struct {
    Bits scale, min; /* float16 */
    Codes numbers[GGML_BLOCK + 2 * GGML_SUB_BLOCKS];
} Block;
#define SUB_SCALES(block) ((block)->numbers + GGML_BLOCK)
#define SUB_MINS(block) (SUB_SCALES(block) + GGML_SUB_BLOCKS)

static TABLE float UNEVEN_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                        1,    13,   25,  38,  53,  69,  89,  113};

/* `width` numbers of a plane, from `first` on, which lie at one `bit` of the bytes from `byte` on.
 */
typedef struct {
    i32 first, byte, bit;
} Run;

QT_INLINE Run next_run(Plane p, Run run) {
    i32 is_full = run.bit + 2 * p.bits > 8;
    return (Run){run.first + p.width, run.byte + is_full * p.width,
                 is_full ? p.bit : run.bit + p.bits};
}
#define EACH_RUN(run, p) \
    for (Run run = {p.first, p.byte, p.bit}; run.first < p.first + p.count; run = next_run(p, run))

/* The block's bytes, as little-endian words. */
QT_INLINE void join(TABLE GgmlType *t, const Block *block, Bits *words) {
    for (i32 i = 0; 4 * i < t->length; i++) words[i] = bits_of(splat(0));
    words[t->scale_byte / 4] |= block->scale << t->scale_byte % 4 * 8;
    if (t->min_byte) words[t->min_byte / 4] |= block->min << t->min_byte % 4 * 8;
    for (i32 i = 0; i < t->plane_count; i++) {
        Plane p = t->planes[i];
        i32 mask = (1 << p.bits) - 1;
        EACH_RUN(run, p) {
            for (u32 k = 0, byte = run.byte; k < (u32)p.width; k++, byte++) {
                Bits part = (Bits)(block->numbers[run.first + k] >> p.shift & mask);
                words[byte / 4] |= part << (byte % 4 * 8 + run.bit);
            }
        }
    }
}

QT_INLINE void split(TABLE GgmlType *t, const Bits *words, Block *block) {
    block->scale = words[t->scale_byte / 4] >> t->scale_byte % 4 * 8 & 0xffff;
    block->min = words[t->min_byte / 4] >> t->min_byte % 4 * 8 & 0xffff;
    Codes none = to_codes(splat(0));
    for (i32 i = 0; i < t->size; i++) block->numbers[i] = none;
    for (i32 s = 0; s * t->sub_block < t->size; s++)
        SUB_SCALES(block)[s] = SUB_MINS(block)[s] = none;
    for (i32 i = 0; i < t->plane_count; i++) {
        Plane p = t->planes[i];
        i32 mask = p.bits == 8 ? -1 : (1 << p.bits) - 1; /* a whole byte keeps its sign */
        EACH_RUN(run, p) {
            for (u32 k = 0, byte = run.byte; k < (u32)p.width; k++, byte++) {
                Codes found = (Codes)(words[byte / 4] << (24 - byte % 4 * 8)) >> (24 + run.bit);
                block->numbers[run.first + k] |= (Codes)((Bits)(found & mask) << p.shift);
            }
        }
    }
}

/* The values of sub-block `s`, which has `n`. */
QT_INLINE void restore(TABLE GgmlType *t, const Block *block, i32 s, i32 n, Reals *values) {
    Reals step = from_half(block->scale), lift = t->min_byte ? -from_half(block->min) : splat(0);
    if (t->size > n) {
        step *= to_reals(SUB_SCALES(block)[s] + t->sub_zero);
        if (t->min_byte) lift = -lift * to_reals(SUB_MINS(block)[s]);
    }
    const Codes *codes = block->numbers + s * n;
    i32 zero = t->zero;
    if (t->method == UNEVEN) {
        EACH_VALUE(i, n) values[i] = step * item(UNEVEN_LEVELS, codes[i]);
    } else {
        EACH_VALUE(i, n) values[i] = step * to_reals(codes[i] + zero) - lift;
    }
}
