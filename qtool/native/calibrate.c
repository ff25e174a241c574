/* Scales from the data: ranges, costs and histograms, and quantize with all of that fused. */
#include <stdlib.h>

#include "quantize.h"

#define SPAN 4096 /* a fit reads about this many values at a time, twice, from cache */

/* ---- Ranges ---- */

/* With `magnitude`, only the greatest |x| is wanted: it goes into `high`, and `low` stays 0. */
typedef struct { Floats low, high; } Extremes;

QT_INLINE Extremes include(Extremes e, Floats values, bool magnitude) {
    if (magnitude) return (Extremes){e.low, greater((Floats)((Ints)values & 0x7fffffff), e.high)};
    return (Extremes){lesser(values, e.low), greater(values, e.high)};
}

/* The extremes in each lane of a run of at least LANES values. Its last vector may overlap. */
QT_INLINE Extremes run_extremes(const void *x, qt_type t, i64 length, bool magnitude) {
    Extremes e = {{0}, {0}}, other = e; /* two, so that neither waits for its last result */
    i64 at = 0;
    for (; at + 2 * LANES <= length; at += 2 * LANES) {
        e = include(e, load_values(x, t, at), magnitude);
        other = include(other, load_values(x, t, at + LANES), magnitude);
    }
    for (; at < length; at += LANES) e = include(e, load_values(x, t, MIN(at, length - LANES)), magnitude);
    return (Extremes){lesser(e.low, other.low), greater(e.high, other.high)};
}

/* Lane b gets the greatest of `vectors[b]`, for each b below `count`, which is a constant. */
QT_INLINE Floats greatest_of_each(Floats *vectors, int count) {
    UNROLLED for (int n = LANES / 2; n; n /= 2, count = (count + 1) / 2)
        UNROLLED for (int b = 0; b < (count + 1) / 2; b++)
            vectors[b] = greater_of_pairs(vectors[2 * b], vectors[MIN(2 * b + 1, count - 1)]);
    return vectors[0];
}

QT_INLINE void widen_range(any_float *low, any_float *high, float least, float greatest) {
    *low = qt_min(least, *low);
    *high = qt_max(greatest, *high);
}

/* Widens LANES ranges, or the first `count`, each by its own lane. */
QT_INLINE void widen_ranges(any_float *low, any_float *high, Extremes e, i64 count) {
    if (count >= LANES) {
        *(Floats *)low = lesser(e.low, *(Floats *)low);
        *(Floats *)high = greater(e.high, *(Floats *)high);
    } else {
        for (i64 b = 0; b < count; b++) widen_range(low + b, high + b, e.low[b], e.high[b]);
    }
}

/* Widens the ranges of `count` blocks, at most LANES, each by its own `width` values. */
QT_INLINE void widen_group(any_float *low, any_float *high, const void *x, qt_type t, int count, i64 width,
                           bool magnitude) {
    Floats highs[LANES], depths[LANES];
#define BLOCK(b) { Extremes e = run_extremes(address(x, t, b * width), t, width, magnitude); highs[b] = e.high, depths[b] = -e.low; }
    if (__builtin_constant_p(width)) { UNROLLED for (int b = 0; b < count; b++) BLOCK(b) }
    else { _Pragma("GCC unroll 1") for (int b = 0; b < count; b++) BLOCK(b) }
    Extremes e = {magnitude ? (Floats){0} : -greatest_of_each(depths, count), greatest_of_each(highs, count)};
    widen_ranges(low, high, e, count);
}

QT_INLINE void widen_blocks(any_float *low, any_float *high, const void *x, qt_type t, i64 count, i64 width,
                            bool magnitude) {
    i64 b = 0;
#define GROUPS(size, width) for (; b + size <= count; b += size) widen_group(low + b, high + b, address(x, t, b * width), t, size, width, magnitude)
    if (width == 16) GROUPS(LANES, 16);
    if (width == 32) GROUPS(LANES, 32);
    GROUPS(LANES, width);
    GROUPS(1, width);
}

static void widen_any_blocks(any_float *low, any_float *high, Values x, i64 from, i64 count, i64 width,
                             bool magnitude) {
    const void *data = address(x.data, x.type, from);
    if (width < LANES) {
        WITH_WIDE_FLOAT(x.type, X, for (i64 b = 0; b < count; b++) for (i64 i = b * width; i < (b + 1) * width; i++) {
            float value = X.bits == 32 ? ((const any_float *)data)[i] : qt_widen(((const any_u16 *)data)[i], X);
            widen_range(low + b, high + b, value, value);
        })
        return;
    }
    WITH_WIDE_FLOAT(x.type, X, magnitude ? widen_blocks(low, high, data, X, count, width, true)
                                         : widen_blocks(low, high, data, X, count, width, false))
}

/* Blocks of one column. */
static void widen_columns(any_float *low, any_float *high, Values x, i64 from, i64 count) {
    i64 whole = count - count % LANES;
    WITH_WIDE_FLOAT(x.type, X, EACH_VECTOR(whole) {
        Floats values = load_values(x.data, X, from + at);
        widen_ranges(low + at, high + at, (Extremes){values, values}, LANES);
    })
    widen_any_blocks(low + whole, high + whole, x, from + whole, count - whole, 1, false);
}

static void widen_by_tile(any_float *lows, any_float *highs, Values x, const Walk *w, bool magnitude) {
    i64 width = w->block[2], from = 0;
    for (const Piece *piece = w->pieces; piece < w->pieces + w->piece_count; from += piece++->length) {
        any_float *low = lows + piece->block, *high = highs + piece->block;
        if (width == 1) {
            widen_columns(low, high, x, from, piece->length);
            continue;
        }
        i64 head = piece->phase ? MIN(width - piece->phase, piece->length) : 0, first = head > 0;
        i64 whole = (piece->length - head) / width, tail = (piece->length - head) % width;
        if (head) widen_any_blocks(low, high, x, from, 1, head, magnitude);
        if (whole) widen_any_blocks(low + first, high + first, x, from + head, whole, width, magnitude);
        first += whole;
        if (tail) widen_any_blocks(low + first, high + first, x, from + piece->length - tail, 1, tail, magnitude);
    }
}

/* The range of each block of a walk. With `magnitude`, only the larger of -low and high is right. */
static void find_ranges(any_float *low, any_float *high, const qt_op *op, const qt_call *call, Walk *walk,
                        bool magnitude) {
    float tile[TILE] ALIGNED;
    memset(low, 0, walk->window * sizeof(float));
    memset(high, 0, walk->window * sizeof(float));
    if (!walk->periodic || walk->window == 1) {
        while (walk_next(walk))
            widen_by_tile(low, high, load_source(tile, op, call, walk->index, walk->n, false), walk, magnitude);
        return;
    }
    /* Short rows would make short loops. But the tiles are all alike, so merge them first. */
    float lows[TILE] ALIGNED = {0}, highs[TILE] ALIGNED = {0};
    while (walk_next(walk)) {
        widen_columns(lows, highs, load_source(tile, op, call, walk->index, walk->n, false), 0, walk->n);
        if (walk->stop - walk->index >= 2 * walk->tile) continue;
        widen_by_tile(low, high, (Values){lows, FLOAT32}, walk, magnitude);
        widen_by_tile(low, high, (Values){highs, FLOAT32}, walk, magnitude);
    }
}

i64 run_ranges(const qt_op *op, qt_call *call) {
    Walk walk;
    walk_start(&walk, op, call->start, 0, call->count);
    find_ranges(call->out, (any_float *)call->out + walk.window, op, call, &walk, false);
    return 0;
}

/* ---- Costs ---- */

QT_INLINE void cost_tile(u32 *costs, const i32 *codes, qt_type t, Operands in, FORM,
                         const any_float *first_scale, float parts, i32 is_first) {
    EACH_VECTOR(in.n) {
        LANES_OF(x, load_values(in.x.data, X, at));
        LANES_OF(restored, restore(codes, t, in, SHIFTED, at));
        LANES_OF(first, SPREAD(first_scale, in.shift));
        if (is_first) { EACH_LANE costs[i] = qt_error_cost(x[lane], restored[lane], first[lane], parts, 1); }
        else { EACH_LANE costs[i] = qt_error_cost(x[lane], restored[lane], first[lane], parts, 0); }
    }
}

QT_INLINE u64 sum_costs(const u32 *costs, i64 n) {
    u64 sum = 0;
    EACH(n) sum += costs[i];
    return sum;
}

static void add_costs(any_u64 *sums, const u32 *costs, const Walk *w) {
    i64 width = w->block[2];
    for (const Piece *piece = w->pieces; piece < w->pieces + w->piece_count; costs += piece++->length) {
        any_u64 *sum = sums + piece->block;
        if (width == 1) {
            EACH(piece->length) sum[i] += costs[i];
            continue;
        }
        for (i64 from = 0, room = width - piece->phase, n; from < piece->length; from += n, room = width) {
            n = MIN(room, piece->length - from);
            *sum++ += n == 32 ? sum_costs(costs + from, 32) : sum_costs(costs + from, n);
        }
    }
}

/* The cost of one candidate for each block of a walk. All parameters are float32. */
static void find_costs(any_u64 *sums, const qt_op *op, const qt_call *call, Walk *walk, const void *scale,
                       const void *offset, const void *first_scale, bool is_first) {
    float tile[TILE] ALIGNED, parts = qt_error_parts(op->target);
    i32 codes[TILE] ALIGNED;
    u32 costs[TILE] ALIGNED;
    qt_call unused = {0};
    Parameters p;
    Parameter first;
    parameters_start(&p, op, scale, FLOAT32, offset, FLOAT32);
    parameter_stored(&first, first_scale, FLOAT32, 1, false);
    memset(sums, 0, walk->window * sizeof(u64));
    while (walk_next(walk)) {
        Operands in = load_operands(tile, op, call, walk, &p, true);
        const any_float *firsts = spread(&first, walk);
        quantize_tile(codes, &in, op->target, op->rule, (Ahead){(uintptr_t)tile, (uintptr_t)tile, 0, 0}, &unused);
        WITH_CODES(op->target, WITH_OPERANDS(&in, cost_tile(costs, codes, T, in, X, SHIFTED, firsts, parts, is_first)))
        add_costs(sums, costs, walk);
    }
}

i64 run_costs(const qt_op *op, qt_call *call) {
    Walk walk;
    for (i64 k = 0; k < op->candidates; k++) {
        walk_start(&walk, op, call->start, 0, call->count);
        i64 row = k * walk.window;
        find_costs((any_u64 *)call->out + row, op, call, &walk, (any_float *)call->scale + row,
                   (any_float *)call->offset + row, call->scale, k == 0);
    }
    return 0;
}

/* ---- The fused fit ---- */

/* One candidate for each block of a span, as the fields of qt_fit. */
typedef struct { i32 *stored, *subnormal; float *scale, *offset; u64 *cost; } Candidate;

typedef struct {
    void *memory;
    i64 capacity;
    float *low, *high, *first_scale;
    Candidate best, next;
} Scratch;

static bool reserve(Scratch *s, i64 blocks) {
    if (blocks <= s->capacity) return true;
    i64 n = s->capacity = (blocks + 15) / 16 * 16;
    free(s->memory);
    float *words = s->memory = aligned_alloc(64, 15 * n * sizeof(float));
    if (!words) return false;
    s->low = words, s->high = words + n, s->first_scale = words + 2 * n;
    for (Candidate *c = &s->best; c; c = c == &s->best ? &s->next : NULL) {
        float *own = words + (c == &s->best ? 3 : 9) * n;
        *c = (Candidate){(i32 *)own, (i32 *)(own + n), own + 2 * n, own + 3 * n, (u64 *)(own + 4 * n)};
    }
    return true;
}

QT_INLINE i64 choose_as(Candidate c, const Scratch *s, i64 n, float ratio, const qt_op *op, qt_type scale_type,
                        i32 asymmetric) {
    const float *low = s->low, *high = s->high;
    qt_limits limits = qt_limits_of(op->target);
    float offset = (float)op->offset, global_scale = (float)op->global_scale;
    i32 unfit[LANES] = {0};
    EACH_VECTOR(n) EACH_LANE {
        qt_fit fit = qt_choose_within(low[i], high[i], ratio, limits, scale_type, asymmetric, offset, global_scale);
        c.stored[i] = (i32)fit.stored;
        c.subnormal[i] = fit.subnormal;
        c.scale[i] = fit.unfit ? INFINITY : fit.scale;
        c.offset[i] = fit.offset;
        unfit[lane] += fit.unfit;
    }
    return sum_lanes(unfit);
}

/* Returns how many blocks are unfit. */
static i64 choose(Candidate c, const Scratch *s, i64 n, float ratio, const qt_op *op, bool asymmetric) {
    IF_WIDE_FLOAT(op->scale_type, return asymmetric ? choose_as(c, s, n, ratio, op, T, 1)
                                                    : choose_as(c, s, n, ratio, op, T, 0))
    IF_TYPE(op->scale_type, E8M0, return choose_as(c, s, n, ratio, op, T, 0))
    return choose_as(c, s, n, ratio, op, E4M3, 0);
}

static void keep_cheaper(Candidate best, Candidate next, i64 n) {
    VECTORISED for (i64 i = 0; i < n; i++) {
        bool cheaper = next.cost[i] < best.cost[i];
#define KEEP(field) { __auto_type a = best.field[i]; __auto_type b = next.field[i]; best.field[i] = cheaper ? b : a; }
        KEEP(stored) KEEP(subnormal) KEEP(scale) KEEP(offset) KEEP(cost)
    }
}

static void store_best(Candidate best, const qt_op *op, qt_call *call, i64 first, i64 count) {
    i32 offsets[TILE] ALIGNED;
    for (i64 from = 0; from < count; from += TILE) {
        i64 n = MIN(TILE, count - from);
        i32 subnormal = 0;
        for (i64 i = 0; i < n; i++) subnormal += best.subnormal[from + i];
        call->subnormal += subnormal;
        store_codes(address(call->scale, op->scale_type, first + from), op->scale_type.bits, best.stored + from, n);
        if (!call->offset) continue;
        EACH_VECTOR(n) EACH_LANE offsets[i] = (i32)best.offset[from + i];
        store_codes(address(call->offset, op->offset_type, first + from), op->offset_type.bits, offsets, n);
    }
}

/* `table` holds the float32 ratios. */
i64 run_fit(const qt_op *op, qt_call *call) {
    const any_float *ratios = call->table;
    bool asymmetric = call->offset;
    Scratch s = {0};
    Walk walk;
    Parameters p;
    parameters_start(&p, op, NULL, FLOAT32, call->offset, FLOAT32);
    for (i64 index = 0, first = 0, count; index < call->count; index += count, first += walk.window) {
        count = whole_blocks(op, call, index, SPAN);
        walk_start(&walk, op, call->start, index, count);
        i64 n = walk.window;
        if (!reserve(&s, n)) return -1;
        find_ranges(s.low, s.high, op, call, &walk, !asymmetric);
        for (i64 i = n; i % LANES; i++) s.low[i] = s.high[i] = 0;
        call->unfit += choose(s.best, &s, n, ratios[0], op, asymmetric);
        if (call->unfit) continue;

        if (op->candidates > 1) memcpy(s.first_scale, s.best.scale, n * sizeof(float));
        for (i64 k = 0; k < op->candidates && op->candidates > 1; k++) {
            Candidate c = k ? s.next : s.best;
            if (k) choose(c, &s, n, ratios[k], op, asymmetric);
            walk_start(&walk, op, call->start, index, count);
            find_costs(c.cost, op, call, &walk, c.scale, c.offset, s.first_scale, k == 0);
            if (k) keep_cheaper(s.best, c, n);
        }
        store_best(s.best, op, call, first, n);

        parameter_move(&p.scale, s.best.scale);
        parameter_move(&p.factor, s.best.scale);
        if (asymmetric) parameter_move(&p.offset, s.best.offset);
        walk_start(&walk, op, call->start, index, count);
        /* Fetch the next span meanwhile, unless two spans would not stay in cache. */
        quantize_walk(op, call, &walk, &p, count <= 16 * SPAN ? count : LEAD);
    }
    free(s.memory);
    return 0;
}

/* ---- Histograms ---- */

#define DIGIT_BITS 11
#define BINS (1 << DIGIT_BITS)

i64 run_histogram(const qt_op *op, qt_call *call) {
    float tile[TILE] ALIGNED;
    /* Each value counts in one slot. NaNs and other keys get a slot per lane, so as not to queue. */
    enum { NANS = 2 * BINS, OTHERS = NANS + LANES };
    u32 slots[TILE] ALIGNED, counts[OTHERS + LANES] = {0};
    u32 shift = op->shift, first = op->prefixes[0], second = op->prefixes[1];
    for (i64 index = 0; index < call->count; index += TILE) {
        i64 n = MIN(TILE, call->count - index);
        const any_float *x = load_source(tile, op, call, index, n, true).data;
        EACH_VECTOR(n) EACH_LANE {
            u32 key = qt_sort_key(x[i]) >> shift, prefix = key >> DIGIT_BITS, digit = key % BINS;
            u32 slot = prefix == first ? digit : prefix == second ? BINS + digit : OTHERS + (u32)lane;
            slots[i] = x[i] != x[i] ? NANS + (u32)lane : slot;
        }
        for (i64 i = 0; i < n; i++) counts[slots[i]]++;
    }
    for (int lane = 0; lane < LANES; lane++) call->nans += counts[NANS + lane];
    memcpy(call->out, counts, BINS * sizeof(u32));
    memcpy((any_u32 *)call->out + BINS, counts + (first == second ? 0 : BINS), BINS * sizeof(u32));
    return 0;
}
