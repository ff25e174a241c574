/* How each of ggml's types chooses the fields of a block, as in ops/ggml/blocks.py.
 * Both fast devices include this file. */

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
    IN_ORDER(i, n) sum += x[i] * x[i];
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
        Reals base = t->sweep.absolute ? splat(0) : root(divide(sum_of_squares(x, n), (float)n));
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
    Reals scale = divide(in->largest, 127.0f), inverse = ratio(splat(1), scale);
    inverse = choose(inverse <= QT_FLOAT_MAX, inverse, splat(0));
    EACH_VALUE(i, 32) {
        /* Halves go away from zero, as in qt_round. */
        Reals level = in->x[i] * inverse;
        level += with_bits((bits_of(level) & 0x80000000u) | bits_of(splat(0x1.fffffep-2f)));
        block->codes[i] = to_codes(level);
    }
    block->scale = to_half(scale);
}

QT_INLINE void centred(TABLE GgmlType *t, const Input *in, Block *block) {
    Reals scale;
    float reach = (float)-t->zero;
    if (in->weighted) {
        Part part;
        weigh(t, CENTRED, in, 0, 32, &part);
        scale = fit_centred(part.x, part.w, 32, reach, block->codes);
    } else {
        scale = divide(peak(in->x, 32), -reach);
        truncated(in->x, splat(0), scale, reach + 0.5f, (float)t->top, block->codes);
    }
    block->scale = to_half(scale);
}

QT_INLINE void with_min(TABLE GgmlType *t, const Input *in, Block *block) {
    Line line;
    float top = (float)t->top;
    if (in->weighted) {
        Part part;
        weigh(t, WITH_MIN, in, 0, 32, &part);
        line = fit_with_min(part.x, part.w, 32, top, t->weighted_sweep, block->codes);
    } else {
        line.min = least(in->x, 32);
        line.scale = divide(greatest(in->x, 32, in->x[0]) - line.min, top);
        truncated(in->x, line.min, line.scale, 0.5f, top, block->codes);
    }
    block->scale = to_half(line.scale), block->min = to_half(line.min);
}

QT_INLINE void power_of_two(TABLE GgmlType *t, const Input *in, Block *block) {
    Bits normal = bits_of(in->largest * 0x1p64f);
    Reals exponent = to_reals((Codes)(normal >> 23) - (126 + 64));
    Reals fraction = with_bits((normal & 0x7fffffu) | bits_of(splat(0.5f)));
    Mask is_rounded_up = exponent + (fraction - 1) * 1.442695f == exponent;
    Codes none = to_codes(splat(0)), code = (to_codes(exponent) + (is_rounded_up & 1) + 124) & 255;
    block->sub_scales[0] = choose_codes(in->largest > 0, code, none);
    Reals step = sub_level(t, block->sub_scales[0]);
    EACH_VALUE(i, 32) {
        /* The last 8 levels are the first 8, negated. Those of the other sign are never nearer. */
        Reals x = magnitude(in->x[i]), lowest = x;
        Codes best = none;
        for (i32 k = 1; k < 8; k++) {
            Reals miss = magnitude(t->levels[k] * step - x);
            best = choose_codes(miss < lowest, none + k, best);
            lowest = lesser(miss, lowest);
        }
        block->codes[i] = best + (((in->x[i] < 0) & (best != 0) & 1) << 3);
    }
}

/* ---- Blocks of 256, in `count` sub-blocks of `n` ---- */

QT_INLINE void recode(TABLE GgmlType *t, const Input *in, i32 n, Block *block) {
    Reals scale = from_half(block->scale), min = t->min_bits ? from_half(block->min) : splat(0);
    float lowest = (float)t->zero, highest = (float)(t->zero + t->top);
    for (i32 s = 0; s < GGML_BLOCK / n; s++) {
        Reals step = scale * to_reals(block->sub_scales[s] + t->sub_zero);
        Reals lift = t->min_bits ? min * to_reals(block->sub_mins[s]) : min;
        Codes *codes = block->codes + s * n;
        EACH_VALUE(i, n) {
            Reals level = nearest(divide(in->x[s * n + i] + lift, step), lowest, highest);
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
    return to_half(divide(largest, top));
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
    Sweep sweep = in->weighted ? t->weighted_sweep : t->sweep;
    for (i32 s = 0; s < count; s++) {
        Part part;
        w[s] = weigh(t, K_WITH_MIN, in, s, n, &part);
        Line line = fit_with_min(part.x, part.w, n, (float)t->top, sweep, block->codes + s * n);
        scales[s] = line.scale, mins[s] = -line.min;
    }
    block->scale = shared(t, in->weighted, scales, w, count, block->sub_scales);
    block->min = shared(t, in->weighted, mins, w, count, block->sub_mins);
    i32 spill = t->spill == INTO_LATER && !in->weighted ? CAPPED : t->spill;
    within_bits(spill, t->sub_top, count, block->sub_scales, block->sub_mins);
    recode(t, in, n, block);
}

/* The scale with which `largest` is -reach, and the codes of `scales`: all 0 unless `used`. */
QT_INLINE void by_peak(TABLE GgmlType *t, const Reals *scales, Reals largest, float reach,
                       Mask used, Block *block) {
    Reals inverse = divide(-reach, largest);
    block->scale = to_half(choose(used, divide(1.0f, inverse), splat(0)));
    for (i32 s = 0; s < 16; s++) {
        Reals code = nearest(inverse * scales[s], -reach, reach - 1) - (float)t->sub_zero;
        block->sub_scales[s] = to_codes(choose(used, code, splat(0)));
    }
}

QT_INLINE void three_bits(TABLE GgmlType *t, const Input *in, Block *block) {
    Reals scales[16], w[16];
    for (i32 s = 0; s < 16; s++) {
        Part part;
        w[s] = weigh(t, THREE_BITS, in, s, 16, &part);
        if (in->weighted) scales[s] = fit_centred(part.x, part.w, 16, 4, block->codes + s * 16);
        else scales[s] = fit_refined(part.x, part.w, 16, 4, block->codes + s * 16);
    }
    Reals largest = peak(scales, 16);
    if (in->weighted) block->scale = to_half(fit_centred(scales, w, 16, 32, block->sub_scales));
    else by_peak(t, scales, largest, 32, largest != 0, block);
    recode(t, in, 16, block);
}

QT_INLINE void six_bits(TABLE GgmlType *t, const Input *in, Block *block) {
    Reals scales[16];
    for (i32 s = 0; s < 16; s++) {
        Part part;
        weigh(t, SIX_BITS, in, s, 16, &part);
        scales[s] = fit_centred(part.x, part.w, 16, 32, block->codes + s * 16);
    }
    Reals largest = peak(scales, 16);
    Mask used = magnitude(largest) >= NEGLIGIBLE;
    by_peak(t, scales, largest, 128, used, block);
    recode(t, in, 16, block);
    if (!any_lane(used == 0)) return;
    for (i32 i = 0; i < GGML_BLOCK; i++)
        block->codes[i] = choose_codes(used, block->codes[i], to_codes(splat(0)));
}

QT_INLINE void uneven(TABLE GgmlType *t, const Input *in, Block *block) {
    i32 count = t->size / 32;
    Reals steps[GGML_BLOCK / 32] = {splat(0)};
    for (i32 s = 0; s < count; s++) {
        Part part;
        weigh(t, UNEVEN, in, s, 32, &part);
        steps[s] = fit_uneven(t->levels, part.x, part.w, 32);
    }
    Reals scale = count > 1 ? -peak(steps, GGML_BLOCK / 32) * 0x1p-5f : steps[0];
    block->scale = to_half(scale);
    for (i32 s = 0; s < count; s++) {
        if (count > 1) {
            Reals level = nearest(ratio(splat(1), scale) * steps[s], -32, 31);
            block->sub_scales[s] = to_codes(level) + 32;
            steps[s] = scale * level;
        }
        Reals inverse = ratio(splat(1), steps[s]);
        EACH_VALUE(i, 32) block->codes[s * 32 + i] = nearest_code(inverse * in->x[s * 32 + i]);
    }
}
