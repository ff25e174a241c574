#include "walk.h"

static i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

/* The fewest values that fill whole bytes of both the input and the output: 1, 2 or 4. */
static i64 group_of(const qt_op *op) { return ceil_div(8, MIN(op->source.bits, op->target.bits)); }

/* The op's grid. Rows of whole blocks are joined into one, so that strips need not stop at each. */
static void simplify(const qt_op *op, i64 *shape, i64 *block) {
    memcpy(shape, op->shape, sizeof op->shape);
    memcpy(block, op->block, sizeof op->block);
    if (block[0] == 1 && block[1] == 1 && shape[2] % block[2] == 0) {
        shape[2] *= shape[0] * shape[1];
        shape[0] = shape[1] = 1;
    }
}

static void locate(i64 *place, const i64 *shape, i64 index) {
    place[2] = index % shape[2];
    place[1] = index / shape[2] % shape[1];
    place[0] = index / shape[2] / shape[1];
}

void walk_start(Walk *w, const qt_op *op, i64 origin, i64 index, i64 count) {
    i64 last[3], low = 0, high = 0;
    /* Within one block of an outer dimension, the values wrap around the inner ones. */
    bool apart = false, split = false;
    simplify(op, w->shape, w->block);
    locate(w->place, w->shape, origin + index);
    locate(last, w->shape, origin + index + count - 1);
    for (int d = 0; d < 3; d++) {
        w->blocks[d] = ceil_div(w->shape[d], w->block[d]);
        w->block_place[d] = w->place[d] / w->block[d];
        w->phase[d] = w->place[d] % w->block[d];
        low = low * w->blocks[d] + (split ? 0 : w->block_place[d]);
        high = high * w->blocks[d] + (split ? w->blocks[d] - 1 : last[d] / w->block[d]);
        apart |= w->place[d] != last[d];
        split |= apart && w->block[d] > 1;
    }
    w->first_block = low;
    w->window = high - low + 1;

    /* Where the blocks repeat after a few values, strips of whole periods are all alike. */
    i64 period = w->shape[2] * (w->blocks[1] == 1 ? 1 : w->shape[1]);
    i64 unit = period * (period * LANES <= STRIP ? LANES : 1);
    while (unit % group_of(op)) unit *= 2;
    w->periodic = w->blocks[0] == 1 && unit <= STRIP;
    w->strip = w->periodic ? STRIP / unit * unit : STRIP;
    w->index = index;
    w->stop = index + count;
    w->n = w->pattern = 0;
}

static void next_row(Walk *w) {
    for (int d = 2; d > 0 && w->place[d] == w->shape[d]; d--) {
        w->place[d] = w->block_place[d] = w->phase[d] = 0;
        w->place[d - 1]++;
        if (++w->phase[d - 1] == w->block[d - 1]) w->phase[d - 1] = 0, w->block_place[d - 1]++;
    }
}

static i64 only_block(const Walk *w) {
    const Piece *piece = w->pieces;
    return w->piece_count == 1 && piece->phase + piece->length <= w->block[2] ? piece->block : -1;
}

bool walk_next(Walk *w) {
    i64 before = w->n;
    w->index += w->n;
    w->n = MIN(w->strip, w->stop - w->index);
    if (w->n == 0 || (w->periodic && w->n == before)) return w->n > 0;
    i64 block_before = w->n == before ? only_block(w) : -1;
    w->piece_count = 0;
    for (i64 left = w->n, length; left; left -= length) {
        const i64 *at = w->block_place;
        i64 block = (at[0] * w->blocks[1] + at[1]) * w->blocks[2] + at[2] - w->first_block;
        length = MIN(left, w->shape[2] - w->place[2]);
        w->pieces[w->piece_count++] = (Piece){block, w->phase[2], length};
        w->place[2] += length;
        w->phase[2] += length;
        if (w->place[2] == w->shape[2]) {
            next_row(w);
        } else if (w->phase[2] >= w->block[2]) {
            w->block_place[2] += w->phase[2] / w->block[2];
            w->phase[2] %= w->block[2];
        }
    }
    w->pattern += block_before < 0 || block_before != only_block(w);
    i64 width = w->block[2];
    bool regular =
        w->piece_count == 1 && w->pieces->phase == 0 && width >= LANES && !(width & (width - 1));
    w->shift = only_block(w) >= 0 ? EVERY_VALUE : regular ? __builtin_ctzll(width) : 0;
    return true;
}

i64 whole_blocks(const qt_op *op, const qt_call *call, i64 index, i64 target) {
    i64 shape[3], block[3], start = call->start + index, end = call->start + call->count;
    simplify(op, shape, block);
    if (block[0] > 1) return end - start;
    /* Whole blocks end every `unit` values, counted anew in each `period`. */
    i64 period = block[1] > 1 ? shape[1] * shape[2] : shape[2];
    i64 unit = block[1] > 1 ? block[1] * shape[2] : block[2];
    i64 stop = start + target - 1;
    do {
        i64 base = stop / period * period;
        stop = base + MIN(((stop - base) / unit + 1) * unit, period);
    } while ((stop - start) % group_of(op) && stop < end);
    return MIN(stop, end) - start;
}

void parameter_move(Parameter *p, const void *stored) {
    p->stored = stored;
    p->pattern = p->first = p->count = 0;
}

void parameter_stored(Parameter *p, const void *stored, qt_type t, float global_scale,
                      bool reciprocal) {
    p->type = t;
    p->global_scale = global_scale;
    p->reciprocal = reciprocal;
    parameter_move(p, stored);
}

void parameter_offsets(Parameter *p, const qt_op *op, const void *stored, qt_type t) {
    parameter_stored(p, stored, t, 1, false);
    if (!stored) EACH_PADDED(STRIP) p->spread[i] = (float)op->offset;
}

/* The values of `count` blocks from `block` on. */
static const any_float *decode(Parameter *p, const Walk *w, i64 block, i64 count) {
    if (block < p->first || block + count > p->first + p->count) {
        i64 n = p->count = MIN(STRIP, w->window - block);
        p->first = block;
        p->decoded = load_floats(p->cache, address(p->stored, p->type, block), p->type, n, 1);
        if (p->global_scale != 1) {
            const any_float *stored = p->decoded;
            EACH_PADDED(n) p->cache[i] = qt_divide(stored[i], p->global_scale);
            p->decoded = p->cache;
        }
        if (p->reciprocal) {
            const any_float *scale = p->decoded;
            EACH_PADDED(n) p->cache[i] = qt_factor(scale[i], (qt_rule){.reciprocal = 1});
            p->decoded = p->cache;
        }
    }
    return p->decoded + (block - p->first);
}

/* Writes whole vectors: what spills over is overwritten next, or is padding. */
QT_INLINE void fill(float *out, float value, i64 n) {
    EACH_PADDED(n) out[i] = value;
}

const any_float *spread(Parameter *p, const Walk *w) {
    if (!p->stored) return p->spread;
    if (w->shift) return decode(p, w, w->pieces->block, ((w->n - 1) >> w->shift) + 1);
    if (p->pattern == w->pattern) return p->spread;
    i64 width = w->block[2];
    if (width == 1 && w->piece_count == 1 && w->n % LANES == 0)
        return decode(p, w, w->pieces->block, w->n);
    float *out = p->spread;
    for (const Piece *piece = w->pieces; piece < w->pieces + w->piece_count;
         out += piece++->length) {
        if (width == 1) {
            memcpy(out, decode(p, w, piece->block, piece->length), piece->length * sizeof(float));
            continue;
        }
        i64 head = MIN(width - piece->phase, piece->length);
        i64 whole = (piece->length - head) / width, tail = (piece->length - head) % width;
        const any_float *values = decode(p, w, piece->block, 1 + whole + (tail > 0));
        fill(out, values[0], head);
        for (i64 b = 0; b < whole; b++) fill(out + head + b * width, values[1 + b], width);
        if (tail) fill(out + piece->length - tail, values[1 + whole], tail);
    }
    fill(out, 1, LANES);
    p->pattern = w->pattern;
    return p->spread;
}
