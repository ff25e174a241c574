/* Convolution of int8 or int16 codes; qtool/ops/convolution.py defines it.
 *
 * The kernels sum raw products, since sum((x - z) * w) = sum(x * w) - z * sum(w). They work on a
 * band of the input (band.h), and their sums go through the output stage while still in cache.
 *
 * The dense kernel has a filter in each lane, as the product has a column. A window is a list of
 * pieces: stretches of neighbouring values, each padded to whole steps with weights of zero.
 * The depthwise kernel has a channel in each lane, and runs along a whole row of the output. */

#include "band.h"
#include "dot.h"
#include "stage.h"

#define PANEL (VECTORS * LANES) /* filters that the micro-kernel takes */
#define BAND_BYTES (1 << 17)
#define PATCH_VALUES 4096 /* about how many sums are made at a time */
#define EXACT_TERMS 256   /* so many products of 16 and 9 bits fit 32 */

/* Adds the products of both 16-bit halves of each lane. */
QT_INLINE Sums dot_shorts(Sums sums, Sums a, Sums b) {
#if defined(__x86_64__)
    return sums + (Sums)X86(madd_epi16)((Operand)a, (Operand)b);
#else
    Ints low = ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16);
    return sums + (Sums)low + (Sums)(((Ints)a >> 16) * ((Ints)b >> 16));
#endif
}

typedef struct {
    i64 offset, length; /* bytes from the window's corner, and values */
} Piece;

/* What follows from a convolution's shape. */
typedef struct {
    qt_convolution c;
    bool shorts, depthwise;
    i64 item, step; /* bytes of a value, and values that a lane takes at once */
    i64 taps, group_filters;
    i64 runs, run, padded_run; /* a window is `runs` stretches of `run` neighbouring values */
    i64 pitch;                 /* from one pixel's sums to the next, or one tap's weights */
    char *weights;
} Layout;

static Layout layout_of(const qt_op *op, const qt_call *call, const void *packed) {
    Layout l = {.shorts = op->source.bits == 16};
    memcpy(&l.c, call->offset, sizeof l.c);
    l.taps = l.c.down.taps * l.c.across.taps;
    l.group_filters = l.c.filters / l.c.groups;
    l.depthwise = l.c.depth == 1 && l.c.groups > 1 && l.taps <= EXACT_TERMS;
    l.item = l.shorts || l.depthwise ? 2 : sizeof(Item);
    l.step = l.shorts ? 2 : STEP;
    l.runs = l.c.groups == 1 && l.c.across.dilation == 1 ? l.c.down.taps : l.taps;
    l.run = l.taps / l.runs * l.c.depth;
    l.padded_run = round_up(l.run, l.step);
    l.pitch = round_up(l.c.filters, LANES) + (l.c.groups > 1) * LANES;
    l.weights = (char *)packed + (-(uintptr_t)packed & 63);
    return l;
}

/* ---- Packing the weights ---- */

/* For each tap, a word for each filter. They start again after the last, as the channels do. */
static void pack_depthwise(const Layout *l, const any_i16 *weights) {
    for (i64 tap = 0; tap < l->taps; tap++) {
        for (i64 j = 0; j < l->pitch; j++) {
            int16_t weight = weights[j % l->c.filters * l->taps + tap];
            ((u32 *)l->weights)[tap * l->pitch + j] = (uint16_t)weight;
        }
    }
}

/* One panel, as an array [runs][padded_run / step][width][step]. */
QT_INLINE void pack_panel(const Layout *l, char *out, const any_i16 *weights, i64 filters,
                          i64 width, i64 item, i64 step) {
    i64 runs = l->runs, run = l->run, padded = l->padded_run;
    memset(out, 0, runs * padded * width * item);
    for (i64 j = 0; j < filters * runs; j++) {
        i64 start = j % runs * padded * width + j / runs * step;
        for (i64 k = 0; k < run; k++) {
            i64 at = start + (k & -step) * width + (k & (step - 1));
            if (item == 2) ((any_i16 *)out)[at] = weights[j * run + k];
            else ((Item *)out)[at] = (Item)weights[j * run + k];
        }
    }
}

/* Packs the int16 weights in `data` into `out`. `offset` holds the qt_convolution. */
i32 pack_filters_chunk(const qt_op *op, qt_call *call) {
    Layout l = layout_of(op, call, call->out);
    const any_i16 *weights = call->data;
    if (l.depthwise) pack_depthwise(&l, weights);
    for (i64 first = 0, filters; !l.depthwise && first < l.c.filters; first += filters) {
        filters = MIN(PANEL, l.group_filters - first % l.group_filters);
        i64 width = round_up(filters, LANES);
        const any_i16 *own = weights + first * l.runs * l.run;
        if (l.shorts) pack_panel(&l, l.weights, own, filters, width, 2, 2);
        else pack_panel(&l, l.weights, own, filters, width, sizeof(Item), STEP);
        l.weights += l.runs * l.padded_run * width * l.item;
    }
    return 0;
}

/* ---- Summing ---- */

/* One call's state. int16 codes have their `sums` added to `totals` before they can overflow. */
typedef struct {
    Layout l;
    const qt_op *op;
    qt_call *call;
    Band band;
    Piece *pieces;
    i64 piece_count, done;
    u32 *sums, *starts; /* what the sums start from: the offset's term, or for int16, zero */
    i64 *totals, *terms;
} Work;

/* The micro-kernel: some pieces of ROWS windows, times `vectors` of filters. */
QT_INLINE void sum_windows(u32 *out, i64 pitch, const u32 *starts, const char *const *windows,
                           i64 skip, const Piece *piece, const Piece *stop, const char *weights,
                           int vectors, bool shorts) {
    const i64 item = shorts ? 2 : sizeof(Item), step = (shorts ? 2 : STEP) * item;
    Sums sums[ROWS][VECTORS];
    const char *corners[ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++) {
        corners[r] = windows[r];
        UNROLLED for (int v = 0; v < vectors; v++) { sums[r][v] = ((const Sums *)starts)[v]; }
    }
    for (; piece < stop; piece++) {
        i64 at = skip + piece->offset, end = at + piece->length * item;
        for (; at < end; at += step, weights += vectors * LANES * step) {
            UNROLLED for (int r = 0; r < ROWS; r++) {
                UNROLLED for (int v = 0; v < vectors; v++) {
                    const Item *a = (const Item *)(corners[r] + at);
                    const Item *b = (const Item *)(weights + v * LANES * step);
                    if (!shorts) sums[r][v] = dot(sums[r][v], load_a(a), load_b(b));
                    else
                        sums[r][v] =
                            dot_shorts(sums[r][v], (Sums){0} + *(const any_u32 *)a, *(Sums *)b);
                }
            }
        }
    }
    UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < vectors; v++) { ((Sums *)(out + r * pitch))[v] = sums[r][v]; }
    }
}

/* The sums of `count` windows with the panel whose first filter is `first`. */
static void sum_panel(Work *w, const char *const *windows, i64 count, i64 first, i64 filters,
                      const char *weights) {
    const Layout *l = &w->l;
    const Piece *end = w->pieces + w->piece_count;
    i64 vectors = round_up(filters, LANES) / LANES, pitch = l->pitch;
    i64 skip = first / l->group_filters * l->c.depth * l->item;
    for (const Piece *piece = w->pieces, *stop; piece < end; piece = stop) {
        i64 terms = 0;
        for (stop = piece; stop < end && (!l->shorts || terms + stop->length <= EXACT_TERMS);)
            terms += stop++->length;
#define SUM_AS(vectors, shorts) \
    for (i64 r = 0; r < count; r += ROWS) \
    sum_windows(w->sums + r * pitch + first, pitch, w->starts + first, windows + r, skip, piece, \
                stop, weights, vectors, shorts)
        UNROLLED for (int v = 1; v <= VECTORS; v++) {
            if (v == vectors && l->shorts) SUM_AS(v, true);
            else if (v == vectors) SUM_AS(v, false);
        }
        weights += terms * vectors * LANES * l->item;
        for (i64 r = 0; l->shorts && r < count; r++) {
            i64 *totals = w->totals + r * l->c.filters + first;
            const i64 *so_far = piece == w->pieces ? w->terms + first : totals;
            const i32 *sums = (const i32 *)w->sums + r * pitch + first;
            EACH(filters) totals[i] = so_far[i] + sums[i];
        }
    }
}

/* While the results from `index` on are staged, the next band's input and the next strip's place in
 * the output are fetched. The input's position is estimated from the output's. */
static Traffic traffic_from(const Work *w, i64 index) {
    const qt_convolution *c = &w->l.c;
    double inputs = (double)c->down.inputs * c->across.inputs * c->groups * c->depth;
    double outputs = (double)c->down.outputs * c->across.outputs * c->filters;
    double bytes = inputs / outputs * w->op->source.bits / 8; /* of input, for each result */
    Cursor in = {(uintptr_t)w->call->data + (i64)(index * bytes) + BAND_BYTES, bytes * TURN + 1};
    Cursor out = cursor(w->call->out, w->op->target.bits, index + STRIP);
    return (Traffic){in, out, .apart = in.step, .advance = FRONTS * in.step};
}

/* Writes the next `n` results, from `totals` for int16 codes, or else from `sums`. */
static void store_results(Work *w, i64 n) {
    qt_call *call = w->call;
    bool wide = w->l.c.accumulator_bits == 64;
    if (w->l.shorts && !wide) EACH(n) w->sums[i] = (u32)w->totals[i];
    if (!call->table && wide) memcpy((any_i64 *)call->out + w->done, w->totals, n * sizeof(i64));
    else if (!call->table) memcpy((any_i32 *)call->out + w->done, w->sums, n * sizeof(i32));
    for (i64 at = 0; call->table && at < n; at += STRIP) {
        i64 count = MIN(STRIP, n - at), index = w->done + at;
        void *out = address(call->out, w->op->target, index);
        if (wide) wide_stage_strip(w->op, call, w->totals + at, index, count);
        else
            stage_strip(out, w->op, call, (i32 *)w->sums + at, index, count,
                        traffic_from(w, index));
    }
    w->done += n;
}

/* All filters on `count` windows. Spare rows repeat the last window. */
static void dense_patch(Work *w, const char **windows, i64 count) {
    const Layout *l = &w->l;
    const char *weights = l->weights;
    i64 all = l->c.filters, pitch = l->pitch;
    for (i64 r = count; r % ROWS; r++) windows[r] = windows[count - 1];
    for (i64 first = 0, filters; first < all; first += filters) {
        filters = MIN(PANEL, l->group_filters - first % l->group_filters);
        sum_panel(w, windows, count, first, filters, weights);
        weights += l->runs * l->padded_run * round_up(filters, LANES) * l->item;
    }
    u32 *sums = w->sums;
    for (i64 r = 1; pitch != all && !l->shorts && r < count; r++) { /* close the rows' gaps */
        EACH_VECTOR(all) *(Words *)(sums + r * all + at) = *(Words *)(sums + r * pitch + at);
    }
    store_results(w, count * all);
}

QT_INLINE void depthwise_row(const Work *w, u32 *out, const char *line, i64 taps) {
    i64 filters = w->l.c.filters, pitch = w->l.pitch, n = w->l.c.across.outputs * filters;
    const u32 *weights = (const u32 *)w->l.weights, *starts = w->starts;
    const Piece *restrict pieces = w->pieces;
    i64 column = 0, advance = LANES % filters;
    EACH_VECTOR(n) {
        Sums sums = *(const Sums *)(starts + column);
        UNROLLED for (i64 tap = 0; tap < taps; tap++) {
            Sums codes = (Sums)widen_16(u, (const void *)(line + pieces[tap].offset + 2 * at));
            sums = dot_shorts(sums, codes, *(const Sums *)(weights + tap * pitch + column));
        }
        *(Sums *)(out + at) = sums;
        column += advance;
        column -= column < filters ? 0 : filters;
    }
}

/* `count` rows of the output, whose windows start in these lines. */
static void depthwise_patch(Work *w, const char **lines, i64 count) {
    i64 filters = w->l.c.filters, n = w->l.c.across.outputs * filters;
    for (i64 r = 0; r < count; r++) {
        if (w->l.taps == 9) depthwise_row(w, w->sums + r * n, lines[r], 9);
        else depthwise_row(w, w->sums + r * n, lines[r], w->l.taps);
    }
    for (i64 at = 0; w->l.shorts && at < count * n; at += filters) EACH(filters) w->totals[at + i] = w->terms[i] + (i32)w->sums[at + i];
    store_results(w, count * n);
}

/* ---- One call ---- */

static Band band_of(const Layout *l) {
    qt_axis a = l->c.across;
    Band band = {.item = l->item, .flip = l->item == 1 && !A_SIGNED ? 0x80 : 0};
    band.repeat = l->depthwise ? l->group_filters : 1;
    band.phases = l->depthwise ? MIN(a.stride, places_of(a)) : 1;
    band.pixel = l->c.groups * l->c.depth * band.repeat * band.item;
    band.phase = round_up(places_of(a), band.phases) / band.phases * band.pixel;
    band.phase += band.phases > 1 ? sizeof(Words) : 0;
    band.line = round_up(band.phases * band.phase + 1, band.phase < 64 ? 4 : 64);
    return band;
}

static void list_pieces(Work *w) {
    const Layout *l = &w->l;
    i64 runs = l->depthwise ? l->taps : l->runs, length = l->depthwise ? 1 : l->padded_run;
    i64 most = l->shorts ? EXACT_TERMS : length, across = l->c.across.taps;
    for (i64 tap = 0; tap < l->taps; tap += l->taps / runs) {
        i64 offset = tap / across * l->c.down.dilation * w->band.line +
                     place_in(&w->band, tap % across * l->c.across.dilation);
        for (i64 k = 0; k == 0 || k < length; k += most)
            w->pieces[w->piece_count++] = (Piece){offset + k * l->item, MIN(most, length - k)};
    }
}

static void list_terms(Work *w) {
    const any_i64 *weight_sums = w->call->scale;
    for (i64 j = 0; j < w->l.pitch; j++) {
        w->terms[j] = -(w->l.c.offset + w->band.flip) * weight_sums[j % w->l.c.filters];
        w->starts[j] = w->l.shorts ? 0 : (u32)w->terms[j];
    }
}

/* The line at which the windows of this row start. Rows count through all images. */
static i64 top_of(qt_axis down, i64 row) {
    return row / down.outputs * places_of(down) + row % down.outputs * down.stride;
}

/* Takes rows of the output for as long as their lines fit the band, and those a patch at a time. */
static void convolve(Work *w, const char **windows, i64 patch, i64 rows, i64 lines) {
    const qt_convolution *c = &w->l.c;
    i64 span = span_of(c->down), across = w->l.depthwise ? 1 : c->across.outputs;
    i64 apart = c->across.stride * w->band.pixel;
    void (*sum_patch)(Work *, const char **, i64) = w->l.depthwise ? depthwise_patch : dense_patch;
    for (i64 row = 0, stop = 0; row < rows;) {
        i64 top = top_of(c->down, row), count = 0;
        while (stop < rows && top_of(c->down, stop) + span - top <= lines) stop++;
        i64 used = top_of(c->down, stop - 1) + span - top;
        load_band(&w->band, w->call->data, w->op->source.bits, c, top, used);
        for (; row < stop; row++) {
            const char *line = w->band.lines + (top_of(c->down, row) - top) * w->band.line;
            for (i64 x = 0; x < across; x++) {
                windows[count++] = line + x * apart;
                if (count == patch) sum_patch(w, windows, count), count = 0;
            }
        }
        if (count) sum_patch(w, windows, count);
    }
}

/* `offset` holds the qt_convolution, `scale` each filter's sum of weights as int64, and `packed`
 * what pack_filters_chunk made. `table` is the stage's, if there is one. */
i32 convolve_chunk(const qt_op *op, qt_call *call) {
    Work w = {.l = layout_of(op, call, call->packed), .op = op, .call = call};
    const Layout *l = &w.l;
    w.band = band_of(l);
    i64 row_values = l->c.across.outputs * l->c.filters, rows = call->count / row_values;
    i64 span = span_of(l->c.down), lines = MAX(BAND_BYTES / w.band.line, 2 * span + ROWS);
    lines = MIN(lines, top_of(l->c.down, rows - 1) + span);
    /* A patch counts rows for the depthwise kernel, and windows for the dense one. */
    i64 unit = l->depthwise ? row_values : l->pitch, patch = MAX(1, PATCH_VALUES / unit);
    if (!l->depthwise) patch = round_up(patch, 4 * ROWS);

    enum { LINES, SUMS, TOTALS, STARTS, TERMS, PIECES, WINDOWS, PARTS };
    i64 sizes[PARTS] = {
        [LINES] = (lines + 1) * w.band.line,
        [SUMS] = patch * unit * sizeof(u32),
        [TOTALS] = l->shorts ? patch * unit * sizeof(i64) : 0,
        [STARTS] = l->pitch * sizeof(u32),
        [TERMS] = l->pitch * sizeof(i64),
        [PIECES] = l->taps * (l->padded_run / EXACT_TERMS + 1) * sizeof(Piece),
        [WINDOWS] = patch * sizeof(char *),
    };
    i64 at[PARTS + 1] = {0};
    for (int part = 0; part < PARTS; part++)
        at[part + 1] = round_up(at[part] + sizes[part], 64) + SPARE;
    char *memory = qt_allocate(at[PARTS]);
    if (!memory) return -1;
    w.band.lines = memory + at[LINES], w.band.scratch = w.band.lines + lines * w.band.line;
    w.sums = (u32 *)(memory + at[SUMS]), w.totals = (i64 *)(memory + at[TOTALS]);
    w.starts = (u32 *)(memory + at[STARTS]), w.terms = (i64 *)(memory + at[TERMS]);
    w.pieces = (Piece *)(memory + at[PIECES]);

    for (i64 i = 0; i <= lines; i++)
        fill_line(&w.band, w.band.lines + i * w.band.line, l->c.padding);
    list_pieces(&w);
    list_terms(&w);
    convolve(&w, (const char **)(memory + at[WINDOWS]), patch, rows, lines);
    qt_free(memory);
    return 0;
}
