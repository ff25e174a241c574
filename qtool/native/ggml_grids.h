/* The search of ops/ggml/grids.py, under the same names: that file gives its reasons.
 * Both fast devices include this one. A vector has `together` values: 8 of 3 levels, or 4 of 8. */

#define LEAST_WEIGHT 0x1p-24f
enum { CODE_MASK = 1023, MOST_HALVES = 81 };

typedef struct {
    Codes codes[GGML_SUB_BLOCK / 4], signs[GGML_SUB_BLOCK / SIGNS_TOGETHER];
    Reals xl, ll;
} GridFit;

QT_INLINE Reals gain_of(const GridFit *fit, Reals step) {
    return step * (fit->xl + fit->xl - step * fit->ll);
}

/* The error of every half that `length` values can have, in the order of `halves`. */
QT_INLINE void half_errors(TABLE GgmlType *t, const Reals *x, const Reals *w, i32 length,
                           Reals step, Reals *sums) {
    i32 levels = length == 4 ? 3 : 8;
    for (i32 i = 0, found = 1; i < length; i++, found *= levels) {
        Reals errors[8];
        EACH_OF_FEW(l, levels) {
            Reals miss = x[i] - step * t->levels[l];
            errors[l] = w[i] * miss * miss;
        }
        for (i32 j = found - 1; j >= 0; j--) {
            Reals before = i ? sums[j] : splat(0);
            EACH_OF_FEW(l, levels) sums[j * levels + l] = before + errors[l];
        }
    }
}

QT_INLINE Codes nearest_vector(TABLE GgmlType *t, const Reals *x, const Reals *w, i32 together,
                               Reals step) {
    Reals first[MOST_HALVES], second[MOST_HALVES];
    half_errors(t, x, w, together / 2, step, first);
    half_errors(t, x + together / 2, w + together / 2, together / 2, step, second);
    i32 count = t->top + 1;
    TABLE u32 *halves = t->table + count * together / 4;
    /* Four minimums do not wait for each other. Each adds its own two bits to the code at the end.
     */
    Codes least[4], first_code = to_codes(splat(0));
    EACH_OF_FEW(k, 4) least[k] = first_code + 0x7ffffffc;
    for (TABLE u32 *end = halves + 2 * count; halves < end; halves += 8, first_code += 4) {
        EACH_OF_FEW(k, 4) {
            Codes error = (Codes)bits_of(first[halves[2 * k]] + second[halves[2 * k + 1]]);
            least[k] = lesser_codes(with_bits_of(CODE_MASK, first_code, error), least[k]);
        }
    }
    Codes found = least[0];
    for (i32 k = 1; k < 4; k++) found = lesser_codes(least[k] + k, found);
    return found & CODE_MASK;
}

/* The signs of 8 values, as bits. */
QT_INLINE Codes negated(TABLE GgmlType *t, const Reals *x, const Reals *w, Reals step) {
    Codes signs = to_codes(splat(0)), odd = signs, cheapest = signs;
    Reals smallest = step * t->levels[0], lowest = splat(INFINITY);
    EACH_OF_FEW(i, SIGNS_TOGETHER) {
        Codes negative = (x[i] < 0) & 1;
        signs |= negative << i, odd ^= negative;
        Reals wrong = magnitude(x[i]) + smallest;
        Reals right = lesser(magnitude(x[i]) - smallest, splat(0));
        Reals loss = w[i] * (wrong * wrong - right * right);
        cheapest = choose_codes(loss < lowest, to_codes(splat(1 << i)), cheapest);
        lowest = lesser(loss, lowest);
    }
    return t->sign_bits == SIGNS_TOGETHER ? signs : signs ^ odd * cheapest;
}

QT_INLINE void fit_vectors(TABLE GgmlType *t, const Part *part, i32 n, i32 together, Reals step,
                           GridFit *fit) {
    Reals x[GGML_SUB_BLOCK], xl = splat(0), ll = splat(0);
    for (i32 at = 0; at < n; at += SIGNS_TOGETHER) {
        Codes signs = negated(t, part->x + at, part->w + at, step);
        fit->signs[at / SIGNS_TOGETHER] = signs;
        EACH_OF_FEW(i, SIGNS_TOGETHER)
            x[at + i] = with_bits(bits_of(part->x[at + i]) ^ (Bits)signs >> i << 31);
    }
    for (i32 at = 0; at < n; at += together) {
        const Reals *w = part->w + at;
        Reals levels[8];
        fit->codes[at / together] = nearest_vector(t, x + at, w, together, step);
        levels_of(t, fit->codes[at / together], together, levels);
        IN_ORDER(i, together) {
            xl += w[i] * levels[i] * x[at + i];
            ll += w[i] * levels[i] * levels[i];
        }
    }
    fit->xl = xl, fit->ll = ll;
}

/* It is compiled once, with the length of a vector as a constant in each branch. */
static void fit_at(TABLE GgmlType *t, const Part *part, i32 n, Reals step, GridFit *fit) {
    if (t->together == 8) fit_vectors(t, part, n, 8, step, fit);
    else fit_vectors(t, part, n, 4, step, fit);
}

QT_INLINE Reals free_step(TABLE GgmlType *t, const Part *part, i32 n) {
    Reals squares = splat(0), weights = splat(0), best = splat(0), most = splat(0);
    EACH_VALUE(i, n) squares += part->w[i] * part->x[i] * part->x[i], weights += part->w[i];
    Reals typical = root(divide(squares, weights));
    for (i32 k = 0; k < t->sweep.tries; k++) {
        GridFit fit;
        fit_at(t, part, n, divide(typical, t->sweep.first + t->sweep.step * (float)k), &fit);
        Reals step = divide(fit.xl, fit.ll), gain = gain_of(&fit, step);
        best = choose(gain > most, step, best), most = greater(gain, most);
    }
    return best;
}

/* Fills in sub-block `s`, with weights relative to the block's `heaviest`. */
QT_INLINE void weigh_relative(TABLE GgmlType *t, const Input *in, i32 s, i32 n, Reals heaviest,
                              Part *part) {
    weigh(t, GRID, in, s, n, part);
    EACH_VALUE(i, n) {
        part->w[i] = in->weighted ? ratio(part->w[i], heaviest) + LEAST_WEIGHT : splat(1);
    }
}

QT_INLINE void grid(TABLE GgmlType *t, const Input *in, i32 n, Block *block) {
    i32 count = GGML_BLOCK / n, codes = n / t->together, signs = n / SIGNS_TOGETHER;
    Reals heaviest = splat(0), free_steps[GGML_SUB_BLOCKS];
    Part part;
    for (i32 s = 0; s < count; s++) {
        weigh(t, GRID, in, s, n, &part);
        heaviest = greatest(part.w, n, heaviest);
    }
    for (i32 s = 0; s < count; s++) {
        weigh_relative(t, in, s, n, heaviest, &part);
        free_steps[s] = free_step(t, &part, n);
    }
    Codes none = to_codes(splat(0));
    Reals largest = greatest(free_steps, count, splat(0)), xl = splat(0), ll = splat(0);
    Reals scale = from_half(to_half(divide(largest, sub_level(t, none + t->sub_top))));
    IN_ORDER(s, count) {
        weigh_relative(t, in, s, n, heaviest, &part);
        Reals place = ratio(free_steps[s], scale * sub_level(t, none)) * 0.5f - 1;
        Codes below = to_codes(nearest(place, 0, (float)(t->sub_top - 1)));
        Reals low_step = scale * sub_level(t, below), high_step = scale * sub_level(t, below + 1);
        GridFit lower, upper;
        fit_at(t, &part, n, low_step, &lower);
        fit_at(t, &part, n, high_step, &upper);
        Mask up = gain_of(&upper, high_step) > gain_of(&lower, low_step);
        block->sub_scales[s] = below + (up & 1);
        for (i32 i = 0; i < codes; i++)
            block->codes[s * codes + i] = choose_codes(up, upper.codes[i], lower.codes[i]);
        for (i32 i = 0; i < signs; i++)
            block->signs[s * signs + i] = choose_codes(up, upper.signs[i], lower.signs[i]);
        Reals chosen = sub_level(t, block->sub_scales[s]);
        xl += chosen * choose(up, upper.xl, lower.xl);
        ll += chosen * chosen * choose(up, upper.ll, lower.ll);
    }
    block->scale = to_half(greater(divide(xl, ll), splat(0)));
}
