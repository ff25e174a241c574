/* How each of ggml's types chooses the fields of a block, as in ops/ggml/blocks.py.
 * Both fast devices include this file. */

#define TOO_LARGE 0x1p30f

/* A block's values, which are no NaN, and what weighs them. */
typedef struct {
    Reals x[GGML_BLOCK], importance[GGML_BLOCK];
    Reals largest; /* magnitude */
    Reals mean;    /* of the squares, times the type's spread. The caller sets that of a row. */
    i32 weighted;  /* without it, `importance` and `mean` are not used */
} Input;

/* One sub-block of an Input. Its own small arrays can stay in a GPU's registers. */
typedef struct {
    Reals x[GGML_SUB_BLOCK], w[GGML_SUB_BLOCK];
} Part;

QT_INLINE Reals sum_of_squares(const Reals *x, i32 n) {
    Reals sum = splat(0);
    for (i32 i = 0; i < n; i++) sum += x[i] * x[i];
    return sum;
}

/* Fills in sub-block `s`, and returns the sum of its weights. */
QT_INLINE Reals weigh(TABLE GgmlType *t, i32 method, const Input *in, i32 s, i32 n, Part *part) {
    Reals *x = part->x, *w = part->w, sum = splat(0);
    EACH_VALUE(i, n) x[i] = in->x[s * n + i];
    if (in->weighted) {
        i32 spreads = t->spread;
        EACH_VALUE(i, n) {
            w[i] = in->importance[s * n + i];
            if (spreads) w[i] *= root(in->mean + x[i] * x[i]);
            sum += w[i];
        }
    } else if (method == K_WITH_MIN) {
        Reals base = t->plain.absolute ? splat(0) : root(sum_of_squares(x, n) / (float)n);
        EACH_VALUE(i, n) w[i] = base + magnitude(x[i]);
    } else {
        EACH_VALUE(i, n) w[i] = x[i] * x[i];
    }
    return sum;
}

/* ---- Blocks of 32 ---- */

/* Each code is `(x - low) / scale + lift`, cut toward zero; or 0, if that is not finite. */
QT_INLINE void truncated(const Reals *x, Reals low, Reals scale, float lift, float top,
                         Codes *codes) {
    Reals inverse = ratio(splat(1), scale);
    Mask finite = magnitude(inverse) <= QT_FLOAT_MAX;
    EACH_VALUE(i, 32) {
        Reals code = lesser((x[i] - low) * inverse + lift, splat(top));
        codes[i] = to_codes(choose(finite, code, splat(0)));
    }
}

QT_INLINE void bytes(const Input *in, Block *block) {
    Reals scale = in->largest / 127, inverse = ratio(splat(1), scale);
    inverse = choose(inverse <= QT_FLOAT_MAX, inverse, splat(0));
    EACH_VALUE(i, 32) {
        /* Halves go away from zero, as in qt_round. */
        Reals level = in->x[i] * inverse;
        level += with_bits((bits_of(level) & 0x80000000u) | bits_of(splat(0x1.fffffep-2f)));
        block->numbers[i] = to_codes(level);
    }
    block->scale = to_half(scale);
}

QT_INLINE void centred(TABLE GgmlType *t, const Input *in, Block *block) {
    Reals scale;
    float reach = (float)-t->zero;
    if (in->weighted) {
        Part part;
        weigh(t, CENTRED, in, 0, 32, &part);
        scale = fit_centred(part.x, part.w, 32, reach, block->numbers);
    } else {
        scale = peak(in->x, 32) / -reach;
        truncated(in->x, splat(0), scale, reach + 0.5f, (float)t->top, block->numbers);
    }
    block->scale = to_half(scale);
}

QT_INLINE void with_min(TABLE GgmlType *t, const Input *in, Block *block) {
    Line line;
    float top = (float)t->top;
    if (in->weighted) {
        Part part;
        weigh(t, WITH_MIN, in, 0, 32, &part);
        line = fit_with_min(part.x, part.w, 32, top, t->weighted, block->numbers);
    } else {
        line.min = least(in->x, 32);
        line.scale = (greatest(in->x, 32, in->x[0]) - line.min) / top;
        truncated(in->x, line.min, line.scale, 0.5f, top, block->numbers);
    }
    block->scale = to_half(line.scale), block->min = to_half(line.min);
}

/* ---- Blocks of 256, in `count` sub-blocks of `n` ---- */

QT_INLINE void recode(TABLE GgmlType *t, const Input *in, i32 n, Block *block) {
    Reals scale = from_half(block->scale), min = t->min_byte ? from_half(block->min) : splat(0);
    float lowest = (float)t->zero, highest = (float)(t->zero + t->top);
    for (i32 s = 0; s < GGML_BLOCK / n; s++) {
        Reals step = scale * to_reals(SUB_SCALES(block)[s] + t->sub_zero);
        Reals lift = t->min_byte ? min * to_reals(SUB_MINS(block)[s]) : min;
        Codes *codes = block->numbers + s * n;
        EACH_VALUE(i, n) {
            Reals level = nearest((in->x[s * n + i] + lift) / step, lowest, highest);
            codes[i] = choose_codes(step != 0, to_codes(level - lowest), codes[i]);
        }
    }
}

/* The float16 by which `codes` give these scales or mins. */
QT_INLINE Bits shared(TABLE GgmlType *t, i32 weighted, const Reals *numbers, const Reals *w,
                      i32 count, Codes *codes) {
    float top = (float)t->sub_top;
    if (weighted) return to_half(fit_unsigned(numbers, w, count, top, codes));
    Reals largest = greatest(numbers, count, splat(0)), inverse = ratio(splat(top), largest);
    for (i32 s = 0; s < count; s++)
        codes[s] = to_codes(nearest(inverse * numbers[s], UNBOUNDED, -UNBOUNDED)) & 255;
    return to_half(largest / top);
}

QT_INLINE void within_bits(i32 spill, i32 top, i32 count, Codes *scales, Codes *mins) {
    for (i32 s = 0; s < count; s++) {
        if (spill == INTO_MINS) mins[s] |= scales[s] >> 4;
        if (spill == INTO_LATER && s < 4)
            scales[s + 4] |= scales[s] >> 6 << 4, mins[s + 4] |= mins[s] >> 6 << 4;
        if (spill == CAPPED) {
            scales[s] = choose_codes(scales[s] > top, scales[s] | top, scales[s]);
            mins[s] = choose_codes(mins[s] > top, mins[s] | top, mins[s]);
        }
        scales[s] &= top, mins[s] &= top;
    }
}

QT_INLINE void k_with_min(TABLE GgmlType *t, const Input *in, i32 n, Block *block) {
    i32 count = GGML_BLOCK / n;
    Reals scales[GGML_SUB_BLOCKS], mins[GGML_SUB_BLOCKS], w[GGML_SUB_BLOCKS];
    Sweep sweep = in->weighted ? t->weighted : t->plain;
    for (i32 s = 0; s < count; s++) {
        Part part;
        w[s] = weigh(t, K_WITH_MIN, in, s, n, &part);
        Line line = fit_with_min(part.x, part.w, n, (float)t->top, sweep, block->numbers + s * n);
        scales[s] = line.scale, mins[s] = -line.min;
    }
    block->scale = shared(t, in->weighted, scales, w, count, SUB_SCALES(block));
    block->min = shared(t, in->weighted, mins, w, count, SUB_MINS(block));
    i32 spill = t->spill == INTO_LATER && !in->weighted ? CAPPED : t->spill;
    within_bits(spill, t->sub_top, count, SUB_SCALES(block), SUB_MINS(block));
    recode(t, in, n, block);
}

/* The scale with which `largest` is -reach, and the codes of `scales`: all 0 unless `used`. */
QT_INLINE void by_peak(TABLE GgmlType *t, const Reals *scales, Reals largest, float reach,
                       Mask used, Block *block) {
    Reals inverse = -reach / largest;
    block->scale = to_half(choose(used, 1 / inverse, splat(0)));
    for (i32 s = 0; s < 16; s++) {
        Reals code = nearest(inverse * scales[s], -reach, reach - 1) - (float)t->sub_zero;
        SUB_SCALES(block)[s] = to_codes(choose(used, code, splat(0)));
    }
}

QT_INLINE void three_bits(TABLE GgmlType *t, const Input *in, Block *block) {
    Reals scales[16], w[16];
    for (i32 s = 0; s < 16; s++) {
        Part part;
        w[s] = weigh(t, THREE_BITS, in, s, 16, &part);
        if (in->weighted) scales[s] = fit_centred(part.x, part.w, 16, 4, block->numbers + s * 16);
        else scales[s] = fit_refined(part.x, part.w, 16, 4, block->numbers + s * 16);
    }
    Reals largest = peak(scales, 16);
    if (in->weighted) block->scale = to_half(fit_centred(scales, w, 16, 32, SUB_SCALES(block)));
    else by_peak(t, scales, largest, 32, largest != 0, block);
    recode(t, in, 16, block);
}

QT_INLINE void six_bits(TABLE GgmlType *t, const Input *in, Block *block) {
    Reals scales[16];
    for (i32 s = 0; s < 16; s++) {
        Part part;
        weigh(t, SIX_BITS, in, s, 16, &part);
        scales[s] = fit_centred(part.x, part.w, 16, 32, block->numbers + s * 16);
    }
    Reals largest = peak(scales, 16);
    Mask used = magnitude(largest) >= NEGLIGIBLE;
    by_peak(t, scales, largest, 128, used, block);
    recode(t, in, 16, block);
    if (!any_lane(used == 0)) return;
    for (i32 i = 0; i < GGML_BLOCK; i++)
        block->numbers[i] = choose_codes(used, block->numbers[i], to_codes(splat(0)));
}

QT_INLINE void uneven(TABLE GgmlType *t, const Input *in, Block *block) {
    i32 count = t->size / 32;
    Reals steps[GGML_BLOCK / 32] = {splat(0)};
    for (i32 s = 0; s < count; s++) {
        Part part;
        weigh(t, UNEVEN, in, s, 32, &part);
        steps[s] = fit_uneven(part.x, part.w, 32);
    }
    Reals scale = count > 1 ? -peak(steps, GGML_BLOCK / 32) / 32 : steps[0];
    block->scale = to_half(scale);
    for (i32 s = 0; s < count; s++) {
        if (count > 1) {
            Reals level = nearest(ratio(splat(1), scale) * steps[s], -32, 31);
            SUB_SCALES(block)[s] = to_codes(level) + 32;
            steps[s] = scale * level;
        }
        Reals inverse = ratio(splat(1), steps[s]);
        EACH_VALUE(i, 32) block->numbers[s * 32 + i] = nearest_code(inverse * in->x[s * 32 + i]);
    }
}

/* Chooses a block's fields, and returns whether it is unfit. `method` and `n` are the type's: they
 * come apart from it so that they can be constants. */
QT_INLINE Mask encode(TABLE GgmlType *t, i32 method, i32 n, Input *in, Block *block) {
    if (in->weighted && t->spread && !t->by_row)
        in->mean = (float)t->spread * sum_of_squares(in->x, t->size) / (float)t->size;
    block->min = bits_of(splat(0));
    if (method == BYTES) bytes(in, block);
    if (method == CENTRED) centred(t, in, block);
    if (method == WITH_MIN) with_min(t, in, block);
    if (method == K_WITH_MIN) k_with_min(t, in, n, block);
    if (method == THREE_BITS) three_bits(t, in, block);
    if (method == SIX_BITS) six_bits(t, in, block);
    if (method == UNEVEN) uneven(t, in, block);
    Mask beyond_half = ((block->scale & 0x7c00) == 0x7c00) | ((block->min & 0x7c00) == 0x7c00);
    return beyond_half | (in->largest >= TOO_LARGE);
}
