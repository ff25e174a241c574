/* quantize with scales from the data, a span of whole blocks at a time: memory is read once. */

#include "calibrate.h"

#define SPAN 4096 /* values; a span is longer if its blocks are */

/* One candidate for each block of a span, as the fields of qt_fit. */
typedef struct {
    i32 *stored, *subnormal;
    float *scale, *offset;
    u64 *cost;
} Candidate;

typedef struct {
    void *memory;
    i64 capacity;
    float *low, *high, *first_scale;
    Candidate best, next;
} Scratch;

static Candidate candidate_at(float *words, i64 n) {
    return (Candidate){(i32 *)words, (i32 *)(words + n), words + 2 * n, words + 3 * n,
                       (u64 *)(words + 4 * n)};
}

static bool reserve(Scratch *s, i64 blocks) {
    if (blocks <= s->capacity) return true;
    i64 n = s->capacity = (blocks + 15) / 16 * 16;
    qt_free(s->memory);
    float *words = s->memory = qt_allocate(15 * n * sizeof(float));
    if (!words) return false;
    s->low = words, s->high = words + n, s->first_scale = words + 2 * n;
    s->best = candidate_at(words + 3 * n, n);
    s->next = candidate_at(words + 9 * n, n);
    return true;
}

QT_INLINE i64 choose_as(Candidate c, const Scratch *s, i64 n, float ratio, const qt_op *op,
                        i32 method, qt_type scale_type, i32 asymmetric, i32 is_signed) {
    const float *low = s->low, *high = s->high;
    qt_type codes = {.method = method}; /* the rest of it is in `limits` */
    qt_limits limits = qt_limits_of(op->target);
    float offset = (float)op->offset, global_scale = (float)op->global_scale;
    i32 unfit[LANES] = {0};
    EACH_PADDED(n) {
        qt_fit fit = qt_choose_within(low[i], high[i], ratio, codes, limits, scale_type, asymmetric,
                                      is_signed, offset, global_scale);
        c.stored[i] = (i32)fit.stored;
        c.subnormal[i] = fit.subnormal;
        c.scale[i] = fit.unfit ? INFINITY : fit.scale;
        c.offset[i] = fit.offset;
        unfit[lane] += fit.unfit;
    }
    return sum_lanes(unfit);
}

/* Returns how many blocks are unfit. */
static i64 choose(Candidate c, const Scratch *s, i64 n, float ratio, const qt_op *op,
                  bool asymmetric) {
    if (op->target.method == QT_POWER_OF_TWO)
        return choose_as(c, s, n, ratio, op, QT_POWER_OF_TWO, E8M0, 0, 0);
    if (op->target.method == QT_TWO_LEVEL)
        return choose_as(c, s, n, ratio, op, QT_TWO_LEVEL, E4M3, 0, 0);
    WITH_WIDE_FLOAT(op->scale_type, T,
                    return asymmetric          ? choose_as(c, s, n, ratio, op, QT_RANGE, T, 1, 0)
                           : op->signed_scales ? choose_as(c, s, n, ratio, op, QT_RANGE, T, 0, 1)
                                               : choose_as(c, s, n, ratio, op, QT_RANGE, T, 0, 0))
}

static void keep_cheaper(Candidate best, Candidate next, i64 n) {
    EACH(n) {
        if (next.cost[i] >= best.cost[i]) continue;
        best.stored[i] = next.stored[i], best.subnormal[i] = next.subnormal[i];
        best.scale[i] = next.scale[i], best.offset[i] = next.offset[i], best.cost[i] = next.cost[i];
    }
}

static void store_best(Candidate best, const qt_op *op, qt_call *call, i64 first, i64 count) {
    i32 offsets[STRIP] ALIGNED;
    for (i64 from = 0; from < count; from += STRIP) {
        i64 n = MIN(STRIP, count - from);
        i32 subnormal = 0;
        for (i64 i = 0; i < n; i++) subnormal += best.subnormal[from + i];
        call->subnormal += subnormal;
        store_codes(address(call->scale, op->scale_type, first + from), op->scale_type.bits,
                    best.stored + from, n);
        if (!call->offset) continue;
        EACH_PADDED(n) offsets[i] = (i32)best.offset[from + i];
        store_codes(address(call->offset, op->offset_type, first + from), op->offset_type.bits,
                    offsets, n);
    }
}

/* `table` holds the float32 ratios. */
i32 fit_chunk(const qt_op *op, qt_call *call) {
    const any_float *ratios = call->table;
    bool asymmetric = call->offset;
    Scratch s = {0};
    Walk walk;
    Parameters p;
    parameters_start(&p, op, NULL, FLOAT32, 1, call->offset, FLOAT32);
    Output output;
    output_start(&output, op, call);
    for (i64 index = 0, first = 0, count; index < call->count;
         index += count, first += walk.window) {
        count = whole_blocks(op, call, index, SPAN);
        walk_start(&walk, op, call->start, index, count);
        i64 n = walk.window;
        if (!reserve(&s, n)) return -1;
        find_ranges(s.low, s.high, op, call, &walk, !asymmetric && !op->signed_scales);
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
        quantize_walk(&output, &walk, &p, count <= 16 * SPAN ? count : 0);
    }
    output_finish(&output);
    qt_free(s.memory);
    return 0;
}
