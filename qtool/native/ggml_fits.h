/* The searches of ops/ggml/fits.py, under the same names: that file gives their reasons.
 * Both fast devices include this one. Each search takes `n` values `x` with their weights `w`. */

#define NEGLIGIBLE 1e-15f
#define ROUNDER 0x1.8p23f    /* a sum with this has no fraction */
#define UNBOUNDED (-0x1p22f) /* `nearest` gives nothing lower */

QT_INLINE Reals magnitude(Reals x) { return with_bits(bits_of(x) & 0x7fffffffu); }
QT_INLINE Reals ratio(Reals top, Reals bottom) {
    return choose(bottom != 0, divide(top, bottom), splat(0));
}

/* Only the sum's mantissa counts, so the exponent is set to the one that ROUNDER has. */
QT_INLINE Reals nearest(Reals x, float lowest, float highest) {
    Reals sum = with_mantissa(x + ROUNDER, ROUNDER);
    return lesser(greater(sum, splat(ROUNDER + lowest)), splat(ROUNDER + highest)) - ROUNDER;
}

/* The same in fewer steps, for an x that is known to lie within 2^22. */
QT_INLINE Reals nearest_of_small(Reals x, float lowest, float highest) {
    return lesser(greater(x, splat(lowest)), splat(highest)) + ROUNDER - ROUNDER;
}

QT_INLINE Reals low_byte(Reals whole) { return to_reals(to_codes(whole) & 255); }

static TABLE float UNEVEN_MIDPOINTS[16] = {-115.5f, -93.5f, -74,   -57,   -42, -28.5f, -16, -4.5f,
                                           7,       19,     31.5f, 45.5f, 61,  79,     101};

/* The line 0.072 x + 7.88 takes midpoint k to between k and k + 1, or at the two ends beyond that.
 * So it names a midpoint next to x, and one comparison settles the side. */
QT_INLINE Codes nearest_code(Reals x) {
    Codes k = to_codes(greater(lesser(x * 0.072f + 7.88f, splat(14)), splat(0)));
    return k + 1 - ((x < item(UNEVEN_MIDPOINTS, k)) & 1);
}

QT_INLINE Reals peak(const Reals *x, i32 n) {
    Reals found = splat(0), largest = splat(0);
    EACH_VALUE(i, n) {
        found = choose(magnitude(x[i]) > largest, x[i], found);
        largest = greater(magnitude(x[i]), largest);
    }
    return found;
}

/* The least and the greatest value. Of equal ones the first stays, with the sign of its zero. */
QT_INLINE Reals least(const Reals *x, i32 n) {
    Reals found = x[0];
    EACH_VALUE(i, n) found = lesser(x[i], found);
    return found;
}
QT_INLINE Reals greatest(const Reals *x, i32 n, Reals found) {
    EACH_VALUE(i, n) found = greater(x[i], found);
    return found;
}

/* The best of the inverse scales that were tried, as `_best_scale` keeps it. */
typedef struct {
    Reals inverse, scale, merit;
} Best;

QT_INLINE void consider(Best *best, i32 is_first, Reals inverse, Reals xl, Reals ll) {
    Reals scale = is_first ? ratio(xl, ll) : divide(xl, ll);
    Best found = {inverse, scale, scale * xl};
    if (is_first) *best = found;
    Mask better = (ll > 0) & (xl * xl > best->merit * ll);
    best->inverse = choose(better, found.inverse, best->inverse);
    best->scale = choose(better, found.scale, best->scale);
    best->merit = choose(better, found.merit, best->merit);
}

/* The peak goes to -(reach + tenths / 10), and its opposite as far the other way. So up to -6
 * tenths no level rounds out of range, and up to 4 none does at the low end. */
enum { NO_CLAMP, CLAMP_HIGH, CLAMP_BOTH };

/* Tries `count` inverse scales, from `tenths` on. Three at once keep a CPU's adders busy. */
QT_INLINE void try_centred(const Reals *x, const Reals *w, i32 n, float reach, Reals largest,
                           i32 tenths, i32 count, i32 clamps, Best *best) {
    Reals inverse[3], xl[3], ll[3];
    for (i32 k = 0; k < count; k++) {
        inverse[k] = divide(-(reach + 0.1f * (float)(tenths + k)), largest);
        xl[k] = ll[k] = splat(0);
    }
    EACH_VALUE(i, n) {
        for (i32 k = 0; k < count; k++) {
            Reals level = inverse[k] * x[i];
            if (clamps != NO_CLAMP) level = lesser(level, splat(reach - 1));
            if (clamps == CLAMP_BOTH) level = greater(level, splat(-reach));
            level = level + ROUNDER - ROUNDER;
            xl[k] += w[i] * x[i] * level;
            ll[k] += w[i] * level * level;
        }
    }
    for (i32 k = 0; k < count; k++) consider(best, count == 1, inverse[k], xl[k], ll[k]);
}

QT_INLINE Reals fit_centred(const Reals *x, const Reals *w, i32 n, float reach, Codes *codes) {
    Reals largest = peak(x, n);
    Best best;
    try_centred(x, w, n, reach, largest, 0, 1, CLAMP_HIGH, &best);
    try_centred(x, w, n, reach, largest, -9, 3, NO_CLAMP, &best);
    for (i32 tenths = -6; tenths < 4; tenths += tenths == -3 ? 4 : 3)
        try_centred(x, w, n, reach, largest, tenths, 3, CLAMP_HIGH, &best);
    for (i32 tenths = 4; tenths < 10; tenths += 3)
        try_centred(x, w, n, reach, largest, tenths, 3, CLAMP_BOTH, &best);
    Mask negligible = magnitude(largest) < NEGLIGIBLE;
    EACH_VALUE(i, n) {
        Reals level = nearest_of_small(best.inverse * x[i], -reach, reach - 1);
        codes[i] = to_codes(choose(negligible, splat(0), level + reach));
    }
    return choose(negligible, splat(0), best.scale);
}

QT_INLINE Reals fit_uneven(TABLE float *levels, const Reals *x, const Reals *w, i32 n) {
    Reals largest = peak(x, n);
    Best best = {splat(0), splat(0), splat(0)};
    for (i32 turn = 0; turn < 16; turn++) {
        Reals inverse =
            turn ? divide((float)(turn - 135), largest) : divide(1.0f, divide(largest, 127.0f));
        Reals xl = splat(0), ll = splat(0);
        EACH_VALUE(i, n) {
            Reals level = item(levels, nearest_code(inverse * x[i]));
            xl += w[i] * level * x[i];
            ll += w[i] * level * level;
        }
        consider(&best, turn == 0, inverse, xl, ll);
    }
    return choose(magnitude(largest) < NEGLIGIBLE, splat(0), best.scale);
}

QT_INLINE Reals refine(const Reals *x, const Reals *w, i32 n, Reals *level, float lowest,
                       float top) {
    i32 in_bytes = lowest == UNBOUNDED;
    Reals xl = splat(0), ll = splat(0);
    IN_ORDER(i, n) {
        xl += w[i] * x[i] * level[i];
        ll += w[i] * level[i] * level[i];
        if (in_bytes) level[i] = low_byte(level[i]);
    }
    for (i32 turn = 0; turn < 5; turn++) {
        i32 changed = 0;
        for (i32 i = 0; i < n; i++) {
            Reals rest_xl = xl - w[i] * x[i] * level[i], rest_ll = ll - w[i] * level[i] * level[i];
            Reals other = nearest(divide(x[i] * rest_ll, rest_xl), lowest, top);
            Reals new_xl = rest_xl + w[i] * x[i] * other, new_ll = rest_ll + w[i] * other * other;
            Mask better = (rest_xl > 0) & ((in_bytes ? rest_ll : new_ll) > 0) & (other != level[i]);
            better &= new_xl * new_xl * ll > xl * xl * new_ll;
            /* Changes are rare, and a branch lets the CPU start on the next value early. */
            if (!any_lane(better)) continue;
            level[i] = choose(better, in_bytes ? low_byte(other) : other, level[i]);
            xl = choose(better, new_xl, xl), ll = choose(better, new_ll, ll);
            changed = 1;
        }
        if (!changed) break;
    }
    return choose(ll > 0, divide(xl, ll), splat(0));
}

QT_INLINE Reals fit_refined(const Reals *x, const Reals *w, i32 n, float reach, Codes *codes) {
    Reals largest = peak(x, n), inverse = divide(-reach, largest), level[GGML_SUB_BLOCK];
    EACH_VALUE(i, n) level[i] = nearest_of_small(inverse * x[i], -reach, reach - 1);
    Reals scale = refine(x, w, n, level, -reach, reach - 1);
    Mask negligible = magnitude(largest) < NEGLIGIBLE;
    EACH_VALUE(i, n) codes[i] = to_codes(choose(negligible, splat(0), level[i] + reach));
    return choose(negligible, splat(0), scale);
}

QT_INLINE Reals fit_unsigned(const Reals *x, const Reals *w, i32 n, float top, Codes *codes) {
    Reals largest = greatest(x, n, splat(0)), winner = divide(top, largest),
          lowest_error = splat(0);
    for (i32 turn = 0; turn < 9; turn++) {
        i32 tenths = turn == 0 ? 0 : turn - 4 - (turn < 5);
        Reals inverse = divide(0.1f * (float)tenths + top, largest), scale = divide(1.0f, inverse),
              error = splat(0);
        IN_ORDER(i, n) {
            Reals level = nearest(inverse * x[i], UNBOUNDED, turn ? top : -UNBOUNDED);
            Reals miss = x[i] - scale * (turn ? level : low_byte(level));
            error += w[i] * miss * miss;
        }
        if (turn == 0) lowest_error = error;
        winner = choose(error < lowest_error, inverse, winner);
        lowest_error = lesser(error, lowest_error);
    }
    Reals level[GGML_SUB_BLOCKS];
    for (i32 i = 0; i < n; i++) level[i] = nearest(winner * x[i], UNBOUNDED, top);
    Reals scale = refine(x, w, n, level, UNBOUNDED, top);
    for (i32 i = 0; i < n; i++)
        codes[i] = to_codes(choose(largest < NEGLIGIBLE, splat(0), level[i]));
    return choose(largest < NEGLIGIBLE, splat(0), scale);
}

/* A value is near `scale * level + min`. */
typedef struct {
    Reals scale, min;
} Line;

QT_INLINE Reals error_of(const Reals *x, const Reals *w, i32 n, const Reals *level, Line line,
                         i32 absolute) {
    Reals error = splat(0);
    if (absolute) {
        EACH_VALUE(i, n) error += w[i] * magnitude(line.scale * level[i] + line.min - x[i]);
    } else {
        EACH_VALUE(i, n) {
            Reals miss = line.scale * level[i] + line.min - x[i];
            error += w[i] * (miss * miss);
        }
    }
    return error;
}

QT_INLINE Line fit_with_min(const Reals *x, const Reals *w, i32 n, float top, Sweep sweep,
                            Codes *codes) {
    Reals low = least(x, n), high = greatest(x, n, x[0]), level[GGML_SUB_BLOCK];
    low = choose(low > 0, splat(0), low);
    Reals sum_w = splat(-0.0f), sum_x = splat(-0.0f);
    EACH_VALUE(i, n) sum_w += w[i], sum_x += w[i] * x[i];

    /* The winner's levels are not kept, but made again from its inverse scale and its origin. */
    Reals winner = divide(top, high - low), origin = low;
    Line best = {divide(1.0f, winner), low};
    EACH_VALUE(i, n) level[i] = nearest(winner * (x[i] - origin), 0, top);
    Reals lowest_error = error_of(x, w, n, level, best, sweep.absolute);
    for (i32 k = 0; k < sweep.tries; k++) {
        Reals inverse = divide(sweep.first + sweep.step * (float)k + top, high - best.min);
        Reals sum_l = splat(0), ll = splat(0), xl = splat(0);
        EACH_VALUE(i, n) {
            level[i] = nearest(inverse * (x[i] - best.min), 0, top);
            Reals wl = w[i] * level[i];
            sum_l += wl, ll += wl * level[i], xl += wl * x[i];
        }
        Reals determinant = sum_w * ll - sum_l * sum_l;
        Line line = {divide(sum_w * xl - sum_x * sum_l, determinant),
                     divide(ll * sum_x - sum_l * xl, determinant)};
        if (any_lane(line.min > 0)) {
            line.scale = choose(line.min > 0, divide(xl, ll), line.scale);
            line.min = choose(line.min > 0, splat(0), line.min);
        }
        Reals error = error_of(x, w, n, level, line, sweep.absolute);
        Mask better = (determinant > 0) & (error < lowest_error);
        winner = choose(better, inverse, winner), origin = choose(better, best.min, origin);
        best.scale = choose(better, line.scale, best.scale);
        best.min = choose(better, line.min, best.min);
        lowest_error = choose(better, error, lowest_error);
    }
    Mask flat = high == low;
    winner = choose(flat, splat(0), winner);
    EACH_VALUE(i, n) codes[i] = to_codes(nearest(winner * (x[i] - origin), 0, top));
    return (Line){choose(flat, splat(0), best.scale), choose(flat, low, best.min)};
}
