/* To and from ggml's types, LANES blocks at a time. */
#include "ggml_lanes.h"
#include "ggml_layout.h"
#include "ggml_fits.h"
#include "ggml_methods.h"
#include "ggml_grids.h"
#include "ggml_encode.h"

#ifdef __clang__
#define EVERY_OTHER_OF(a, b, first) __builtin_shufflevector(a, b, EVERY_OTHER(first))
#else
#define EVERY_OTHER_OF(a, b, first) __builtin_shuffle(a, b, (Ints){EVERY_OTHER(first)})
#endif

/* Each round parts the even items from the odd, which rotates the bits of an item's index by one.
 */
QT_INLINE void transpose(Bits *square) {
    UNROLLED for (i32 round = 0; round < __builtin_ctz(LANES); round++) {
        Bits parted[LANES];
        UNROLLED for (i32 i = 0; i < LANES / 2; i++) {
            parted[i] = EVERY_OTHER_OF(square[2 * i], square[2 * i + 1], 0);
            parted[i + LANES / 2] = EVERY_OTHER_OF(square[2 * i], square[2 * i + 1], 1);
        }
        UNROLLED for (i32 i = 0; i < LANES; i++) square[i] = parted[i];
    }
}

/* Gives each lane the first `n` words of its row, or up to a vector more. */
static void to_lanes(void *lanes, const void *const *rows, i32 n) {
    EACH_VECTOR(n) {
        Bits square[LANES];
        UNROLLED for (i32 i = 0; i < LANES; i++) square[i] = ((const Words *)rows[i])[at / LANES];
        transpose(square);
        UNROLLED for (i32 i = 0; i < LANES; i++)((Words *)lanes)[at + i] = square[i];
    }
}

/* The reverse, into rows that are `pitch` words apart. */
static void to_rows(void *rows, i32 pitch, const void *lanes, i32 n) {
    EACH_VECTOR(n) {
        Bits square[LANES];
        UNROLLED for (i32 i = 0; i < LANES; i++) square[i] = ((const Words *)lanes)[at + i];
        transpose(square);
        UNROLLED for (i32 i = 0; i < LANES; i++) * (Words *)((any_u32 *)rows + i * pitch + at) =
            square[i];
    }
}

/* The call's `table` is the first `depth` words of a GgmlType, at any address. */
static const GgmlType *copy_type(GgmlType *type, const qt_op *op, const qt_call *call) {
    return memcpy(type, call->table, op->depth * sizeof(u32));
}

static const float ZEROS[GGML_BLOCK]; /* for the lanes that have no block */

/* The mean of a row's squares. They are added by index, so there is nothing to vectorise. */
static float row_mean(const qt_op *op, const void *row, float *strip) {
    float sum = 0;
    for (i64 at = 0; at < op->columns; at += GGML_BLOCK) {
        i64 n = MIN(GGML_BLOCK, op->columns - at);
        const any_float *x = load_floats(strip, address(row, op->source, at), op->source, n, 0);
        EACH(n) strip[i] = x[i] == x[i] ? x[i] * x[i] : 0;
        for (i64 i = 0; i < n; i++) sum += strip[i];
    }
    return sum / (float)op->columns;
}

/* Each lane's largest magnitude, or NaN if it has one. */
QT_INLINE Reals largest_of(const Reals *x, i32 n) {
    Ints largest = {0};
    EACH_VALUE(k, n) largest = keep_largest(largest, x[k]);
    return (Reals)largest;
}

/* Loads `live` blocks from the value `first` on. The last lane's mean carries over to the next. */
static void load_blocks(const qt_op *op, qt_call *call, const GgmlType *t, i64 first, i32 live,
                        Input *in) {
    float strip[LANES * GGML_BLOCK] ALIGNED;
    const void *rows[LANES], *data = address(call->data, op->source, first);
    const any_float *x = load_floats(strip, data, op->source, live * t->size, 0);
    for (i32 i = 0; i < LANES; i++) rows[i] = i < live ? x + i * t->size : ZEROS;
    to_lanes(in->x, rows, t->size);
    in->largest = largest_of(in->x, t->size);
    if (any_lane(in->largest != in->largest)) {
        any_float *each = (any_float *)in->x;
        for (i32 i = 0; i < LANES * t->size; i++)
            if (each[i] != each[i]) each[i] = 0, call->nans++;
        in->largest = largest_of(in->x, t->size);
    }
    if (!in->weighted) return;

    float mean = in->mean[LANES - 1];
    for (i64 i = 0, column = first % op->columns; i < live; i++) {
        if (t->by_row && !column)
            mean = row_mean(op, address(data, op->source, i * t->size), strip);
        in->mean[i] = mean;
        rows[i] = (const any_float *)call->scale + column;
        column = column + t->size < op->columns ? column + t->size : 0;
    }
    to_lanes(in->importance, rows, t->size);
}

typedef struct {
    double signal[LANES], noise[LANES], output_signal[LANES], output_noise[LANES];
    Reals largest;
} Errors;

/* A block's squares are added in float32, so its values are first brought near 1. */
static void measure(const GgmlType *t, const Input *in, const Block *block, Errors *errors) {
    Reals signal = splat(0), noise = splat(0), largest = errors->largest;
    Reals output_signal = splat(0), output_noise = splat(0);
    Reals unit = with_bits(bits_of(greater(in->largest, splat(0x1p-126f))) & 0x7f800000);
    Reals inverse = 1 / unit;
    for (i32 s = 0, n = t->sub_block; s * n < t->size; s++) {
        Reals restored[GGML_SUB_BLOCK];
        restore(t, block, s, n, restored);
        EACH_VALUE(i, n) {
            Reals x = in->x[s * n + i], miss = x - restored[i];
            largest = greater(magnitude(miss), largest);
            Reals square = x * inverse * (x * inverse), loss = miss * inverse * (miss * inverse);
            Reals weight = in->weighted ? in->importance[s * n + i] : splat(0);
            signal += square, output_signal += weight * square;
            noise += loss, output_noise += weight * loss;
        }
    }
    errors->largest = largest;
    for (i32 i = 0; i < LANES; i++) {
        double area = (double)unit[i] * unit[i];
        errors->signal[i] += signal[i] * area, errors->output_signal[i] += output_signal[i] * area;
        errors->noise[i] += noise[i] * area, errors->output_noise[i] += output_noise[i] * area;
    }
}

static void store_blocks(const GgmlType *t, const Block *block, i32 live, char *out) {
    Bits words[GGML_WORDS];
    u32 rows[LANES][GGML_WORDS] ALIGNED;
    join(t, block, words);
    to_rows(rows, GGML_WORDS, words, (t->length + 3) / 4);
    for (i32 i = 0; i < live; i++) memcpy(out + i * t->length, rows[i], t->length);
}

/* With importance, the call's `scale` holds that of the op's `columns`, and the chunk whole rows.
 */
i32 ggml_encode_chunk(const qt_op *op, qt_call *call) {
    GgmlType type;
    const GgmlType *t = copy_type(&type, op, call);
    Input in;
    Block block;
    Errors errors = {0};
    in.weighted = call->scale != NULL, in.mean = splat(0);
    for (i64 first = 0, blocks = call->count / t->size; first < blocks; first += LANES) {
        i32 live = (i32)MIN(LANES, blocks - first);
        load_blocks(op, call, t, first * t->size, live, &in);
        Mask unfit = encode(t, t->method, t->sub_block, &in, &block);
        if (any_lane(unfit))
            for (i32 i = 0; i < live; i++) call->unfit += unfit[i] != 0;
        if (op->stats) measure(t, &in, &block, &errors);
        store_blocks(t, &block, live, (char *)call->out + first * t->length);
    }
    for (i32 i = 0; i < LANES; i++) {
        call->signal += errors.signal[i], call->noise += errors.noise[i];
        call->output_signal += errors.output_signal[i];
        call->output_noise += errors.output_noise[i];
        call->max_error = MAX(call->max_error, errors.largest[i]);
    }
    return 0;
}

i32 ggml_decode_chunk(const qt_op *op, qt_call *call) {
    GgmlType type;
    const GgmlType *t = copy_type(&type, op, call);
    u32 copies[LANES][GGML_WORDS] ALIGNED = {0}; /* whole vectors are read, so blocks are copied */
    const void *rows[LANES];
    for (i32 i = 0; i < LANES; i++) rows[i] = copies[i];
    for (i64 first = 0, blocks = call->count / t->size; first < blocks; first += LANES) {
        i32 live = (i32)MIN(LANES, blocks - first), n = t->sub_block;
        for (i32 i = 0; i < live; i++)
            memcpy(copies[i], (const char *)call->data + (first + i) * t->length, t->length);
        Bits words[GGML_WORDS];
        Block block;
        to_lanes(words, rows, (t->length + 3) / 4);
        split(t, words, &block);

        float values[LANES * GGML_BLOCK] ALIGNED;
        for (i32 s = 0; s * n < t->size; s++) {
            Reals restored[GGML_SUB_BLOCK];
            restore(t, &block, s, n, restored);
            to_rows(values + s * n, t->size, restored, n);
        }
        for (i64 at = 0, count = live * t->size; at < count; at += STRIP) {
            i64 length = MIN(STRIP, count - at);
            void *out = address(call->out, op->target, first * t->size + at);
            call->saturated += store_floats(out, op->target, values + at, length, true, false);
        }
    }
    return 0;
}
