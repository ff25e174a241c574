/* Scales from the data: ranges, costs and histograms, and quantize with all of that fused. */
#include <stdlib.h>

#include "quantize.h"

#define SPAN (4 * TILE) /* a fit reads about this many values at a time, twice, from cache */
#define RUNS (TILE / LANES + 2)

/* ---- Ranges ---- */

/* Turns `count` groups of LANES into the greatest of each, by halving all groups at once. */
static const float *fold_lanes(float *lanes, i64 count) {
    for (i64 n = count * LANES / 2; n >= count; n /= 2) {
        EACH_VECTOR(n) EACH_LANE lanes[i] = qt_max(lanes[2 * i], lanes[2 * i + 1]);
    }
    return lanes;
}

/* The greatest of x and of -x in each lane of a run of at least LANES values. With `magnitude`,
 * just the greatest |x|. */
QT_INLINE void run_extremes(float *highs, float *depths, const any_float *x, i64 length, bool magnitude) {
    float high[LANES] = {0}, low[LANES] = {0};
    for (i64 from = 0; from < length; from += LANES) {
        i64 at = MIN(from, length - LANES);
        EACH_LANE {
            high[lane] = qt_max(magnitude ? qt_abs(x[i]) : x[i], high[lane]);
            low[lane] = qt_min(x[i], low[lane]);
        }
    }
    i64 at = 0;
    EACH_LANE highs[i] = high[i];
    if (!magnitude) EACH_LANE depths[i] = -low[i];
}

QT_INLINE void widen_range(any_float *low, any_float *high, float least, float greatest) {
    *low = qt_min(least, *low);
    *high = qt_max(greatest, *high);
}

QT_INLINE void widen_by_run(any_float *low, any_float *high, const any_float *x, i64 length) {
    for (i64 i = 0; i < length; i++) widen_range(low, high, x[i], x[i]);
}

/* Widens the ranges of `count` blocks, each by its own `width` values. */
QT_INLINE void widen_blocks(any_float *low, any_float *high, const any_float *x, i64 count, i64 width,
                            bool magnitude) {
    if (width < LANES) {
        for (i64 b = 0; b < count; b++) widen_by_run(low + b, high + b, x + b * width, width);
        return;
    }
    float highs[RUNS * LANES] ALIGNED, depths[RUNS * LANES] ALIGNED;
    for (i64 b = 0; b < count; b++)
        run_extremes(highs + b * LANES, depths + b * LANES, x + b * width, width, magnitude);
    for (i64 i = count * LANES; i < (count + 2) * LANES; i++) highs[i] = depths[i] = 0;
    fold_lanes(highs, count);
    if (!magnitude) fold_lanes(depths, count);
    VECTORISED for (i64 b = 0; b < count; b++) widen_range(low + b, high + b, magnitude ? 0 : -depths[b], highs[b]);
}

static void widen_any_blocks(any_float *low, any_float *high, const any_float *x, i64 count, i64 width,
                             bool magnitude) {
    if (!count || !width) return;
    if (magnitude && width == 16) widen_blocks(low, high, x, count, 16, true);
    else if (magnitude && width == 32) widen_blocks(low, high, x, count, 32, true);
    else if (magnitude) widen_blocks(low, high, x, count, width, true);
    else if (width == 32) widen_blocks(low, high, x, count, 32, false);
    else widen_blocks(low, high, x, count, width, false);
}

static void widen_by_tile(any_float *lows, any_float *highs, const any_float *x, const Walk *w, bool magnitude) {
    i64 width = w->block[2];
    for (const Piece *piece = w->pieces; piece < w->pieces + w->piece_count; x += piece++->length) {
        any_float *low = lows + piece->block, *high = highs + piece->block;
        if (width == 1) {
            VECTORISED for (i64 i = 0; i < piece->length; i++) widen_range(low + i, high + i, x[i], x[i]);
            continue;
        }
        i64 head = piece->phase ? MIN(width - piece->phase, piece->length) : 0, first = head > 0;
        i64 whole = (piece->length - head) / width, tail = (piece->length - head) % width;
        widen_any_blocks(low, high, x, 1, head, magnitude);
        widen_any_blocks(low + first, high + first, x + head, whole, width, magnitude);
        first += whole;
        widen_any_blocks(low + first, high + first, x + piece->length - tail, 1, tail, magnitude);
    }
}

/* The range of each block of a walk. With `magnitude`, only the larger of -low and high is right. */
static void find_ranges(any_float *low, any_float *high, const qt_op *op, const qt_call *call, Walk *walk,
                        bool magnitude) {
    float tile[TILE] ALIGNED;
    memset(low, 0, walk->window * sizeof(float));
    memset(high, 0, walk->window * sizeof(float));
    while (walk_next(walk))
        widen_by_tile(low, high, load_source(tile, op, call, walk->index, walk->n), walk, magnitude);
}

i64 run_ranges(const qt_op *op, qt_call *call) {
    Walk walk;
    walk_start(&walk, op, call->start, 0, call->count);
    find_ranges(call->out, (any_float *)call->out + walk.window, op, call, &walk, false);
    return 0;
}

/* ---- Costs ---- */

QT_INLINE void cost_tile(u32 *costs, const i32 *codes, const Operands *in, const qt_type T,
                         const any_float *first_scale, float parts, i32 is_first) {
    EACH_VECTOR(in->n) EACH_LANE costs[i] = qt_error_cost(in->x[i], RESTORED(i), first_scale[i], parts, is_first);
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
        WITH_CODES(op->target, cost_tile(costs, codes, &in, T, firsts, parts, is_first))
        EACH_RUN(walk, u64 sum = 0; for (i64 i = from; i < from + length; i++) sum += costs[i]; sums[block] += sum)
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
        quantize_walk(op, call, &walk, &p, count <= 64 * TILE ? count : TILE);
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
        const any_float *x = load_source(tile, op, call, index, n);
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
