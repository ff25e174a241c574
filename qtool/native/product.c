/* The 8-bit matrix product.
 *
 * Both operands are moved by 128 where the instruction wants the other signedness, and their
 * offsets with them. The offsets then come out of the sum, all in wrapping 32-bit arithmetic:
 *     sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b - zb) - zb * sum(a)
 *
 * B is first packed into panels of PANEL columns, each an array of [K / STEP][columns][STEP] bytes
 * with K padded by zeros. The last panel may be narrower. Whole vectors are read from it all the
 * same, and what the spare lanes compute is never stored.
 *
 * The result is then made a patch at a time, which is a rectangle that stays in cache. */

#include "dot.h"
#include "stage.h"

#define PANEL (VECTORS * LANES)          /* columns of B that the micro-kernel takes */
#define DEPTH (2048 / (i64)sizeof(Item)) /* values of K at a time: a panel stays in L1 or L2 */
#define PATCH_ROWS 128                   /* with DEPTH, these rows of A stay in L2 */
#define PATCH_COLUMNS 256
#define LINE 64      /* bytes */
#define SHORT_ROW 16 /* rows of A up to this long are not worth a vector loop each */

_Static_assert(QT_PACKED_DEPTH % STEP == 0, "K must be padded to whole steps");
_Static_assert(63 + PANEL * STEP <= QT_PACKED_SPARE, "the last panel is read past its end");

static i64 round_up(i64 n, i64 unit) { return (n + unit - 1) / unit * unit; }

/* What to add to a type's values to make them signed, or unsigned. In 8 bits that flips the top
 * one. */
static i32 move_of(qt_type t, bool to_signed) {
    return (t.kind == QT_INT) == to_signed ? 0 : to_signed ? -128 : 128;
}

typedef struct {
    int8_t *bytes;
    i64 width;
} Panel;

/* The panel that starts at this column. */
static Panel panel_at(const qt_op *op, const void *packed, i64 column) {
    int8_t *aligned = (int8_t *)packed + (-(uintptr_t)packed & 63);
    return (Panel){aligned + column * round_up(op->depth, STEP), MIN(PANEL, op->columns - column)};
}

/* Where the instruction takes items wider than bytes, a panel is widened as it is needed. */
typedef Item Widened[sizeof(Item) == 1 ? 1 : DEPTH * PANEL] ALIGNED;

/* Up to DEPTH values of K, from k on, of each column of a panel. */
static const Item *panel_items(Item *restrict widened, Panel panel, i64 k, i64 depth) {
    const int8_t *bytes = panel.bytes + k * panel.width;
    if (sizeof(Item) == 1) return (const Item *)bytes;
    i64 n = depth * panel.width + (PANEL - panel.width) * STEP;
    EACH(n) widened[i] = bytes[i];
    return widened;
}

/* ---- Packing B ---- */

/* A rectangle of B. `data` points at its first value, and the pitches lead to the next ones. */
typedef struct {
    const uint8_t *data;
    i64 k_pitch, column_pitch, depth, width;
} Rectangle;

/* Packs up to STEP values of each column. */
QT_INLINE void pack_step(int8_t *restrict out, Rectangle b, uint8_t flip) {
    if (b.depth < STEP) memset(out, 0, b.width * STEP);
    EACH(b.width) {
        for (i64 k = 0; k < b.depth; k++)
            out[i * STEP + k] = (int8_t)(b.data[k * b.k_pitch + i * b.column_pitch] ^ flip);
    }
}

/* Packs one cache line of each column, where the values of a column are neighbours. */
static void pack_lines(int8_t *restrict out, i64 panel_width, Rectangle b, uint8_t flip) {
    for (i64 j = 0; j < b.width; j++) {
        uint8_t line[LINE];
        EACH(LINE) line[i] = b.data[j * b.column_pitch + i] ^ flip;
        UNROLLED for (i64 k = 0; k < LINE; k += STEP) {
            memcpy(out + k * panel_width + j * STEP, line + k, STEP);
        }
    }
}

/* Packs a rectangle within one panel. The usual cases get constants, and so faster code. */
static void pack_rectangle(int8_t *out, i64 panel_width, Rectangle b, uint8_t flip) {
    for (i64 k = 0, depth; k < b.depth; k += depth, out += panel_width * depth) {
        const uint8_t *data = b.data + k * b.k_pitch;
        depth = b.k_pitch == 1 && b.depth - k >= LINE ? LINE : MIN(STEP, b.depth - k);
        Rectangle part = {data, b.k_pitch, b.column_pitch, depth, b.width};
        if (depth == LINE) pack_lines(out, panel_width, part, flip);
        else if (depth < STEP || b.width < PANEL || b.column_pitch != 1) pack_step(out, part, flip);
        else pack_step(out, (Rectangle){data, b.k_pitch, 1, STEP, PANEL}, flip);
    }
}

/* Adds up `width` columns of a panel from `first` on, over the values of K from `k` to `stop`. */
static void add_columns(any_u32 *totals, Panel panel, i64 first, i64 width, i64 k, i64 stop) {
    Widened widened;
    Item ones[STEP];
    Sums sums[VECTORS] = {0};
    for (int i = 0; i < STEP; i++) ones[i] = 1;
    for (; k < stop; k += DEPTH) {
        i64 depth = round_up(MIN(DEPTH, stop - k), STEP);
        const Item *items = panel_items(widened, panel, k, depth);
        for (i64 d = 0; d < depth; d += STEP, items += panel.width * STEP) {
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                sums[v] = dot(sums[v], load_a(ones), load_b(items + v * LANES * STEP));
            }
        }
    }
    u32 lanes[PANEL];
    memcpy(lanes, sums, sizeof lanes);
    EACH(width) totals[i] += lanes[first + i];
}

/* Packs `count` lines of B from `start` on, which `data` holds, into `out`. A line is a column if
 * B is transposed. Otherwise it is a row, and `start` is a multiple of QT_PACKED_DEPTH. These
 * lines' share of each of their columns' sums is added to `scale`, which holds uint32. */
i32 pack_chunk(const qt_op *op, qt_call *call) {
    uint8_t flip = (uint8_t)move_of(op->offset_type, true);
    bool transposed = op->b_transposed;
    i64 top = transposed ? 0 : call->start, left = transposed ? call->start : 0;
    Rectangle b = transposed ? (Rectangle){call->data, 1, op->depth, op->depth, call->count}
                             : (Rectangle){call->data, op->columns, 1, call->count, op->columns};
    /* Bands of rows keep the reads of a row-major B within a few pages. */
    i64 band = transposed ? DEPTH : 32;
    for (i64 k = 0; k < b.depth; k += band) {
        for (i64 j = 0, width; j < b.width; j += width) {
            i64 first = (left + j) % PANEL, depth = MIN(band, b.depth - k);
            Panel panel = panel_at(op, call->out, left + j - first);
            width = MIN(PANEL - first, b.width - j);
            const uint8_t *data = b.data + k * b.k_pitch + j * b.column_pitch;
            pack_rectangle(panel.bytes + (top + k) * panel.width + first * STEP, panel.width,
                           (Rectangle){data, b.k_pitch, b.column_pitch, depth, width}, flip);
            add_columns((any_u32 *)call->scale + j, panel, first, width, top + k, top + k + depth);
        }
    }
    return 0;
}

/* ---- Multiplying ---- */

/* Some rows of A, and their products with some columns of B. Pitches lead from row to row. */
typedef struct {
    Item *a;
    u32 *sums;
    i64 a_pitch, pitch, rows, column, width;
    u32 row_sums[PATCH_ROWS];
} Patch;

/* Copies values of A as the instruction wants them, and returns their sum. */
QT_INLINE u32 copy_items(Item *restrict items, const uint8_t *restrict a, i64 n, uint8_t flip) {
    u32 sum = 0;
    for (i64 k = 0; k < n; k++) {
        items[k] = (int8_t)(a[k] ^ flip);
        sum += A_SIGNED ? (u32)(int8_t)(a[k] ^ flip) : (uint8_t)(a[k] ^ flip);
    }
    return sum;
}

/* A row needs no padding: whatever follows it meets the zeros that B is padded with. */
static void load_rows(Patch *p, const uint8_t *a, i64 depth, uint8_t flip) {
    i64 rows = p->rows;
    if (depth > SHORT_ROW) {
        for (i64 r = 0; r < rows; r++)
            p->row_sums[r] = copy_items(p->a + r * p->a_pitch, a + r * depth, depth, flip);
        return;
    }
    copy_items(p->a, a, rows * depth, flip);
    const Item *item = p->a;
    for (i64 r = 0; r < rows; r++) {
        u32 sum = 0;
        UNROLLED for (i64 k = 0; k < SHORT_ROW; k++, item++) {
            if (k == depth) break;
            sum += A_SIGNED ? (u32)*item : (uint8_t)*item;
        }
        p->row_sums[r] = sum;
    }
}

/* The micro-kernel: adds `rows` rows of A times a panel to `out`, or with `first`, sets it. */
QT_INLINE void multiply(u32 *out, i64 pitch, const Item *a, i64 a_pitch, const Item *b, i64 width,
                        i64 depth, bool first, int rows) {
    Sums sums[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            sums[r][v] = first ? (Sums){0} : ((Sums *)(out + r * pitch))[v];
        }
    }
    for (i64 k = 0; k < depth; k += STEP, b += width * STEP) {
        Operand columns[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) { columns[v] = load_b(b + v * LANES * STEP); }
        UNROLLED for (int r = 0; r < rows; r++) {
            Operand row = load_a(a + r * a_pitch + k);
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                sums[r][v] = dot(sums[r][v], row, columns[v]);
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) { ((Sums *)(out + r * pitch))[v] = sums[r][v]; }
    }
}

static void multiply_patch(const Patch *p, const qt_op *op, const void *packed) {
    Widened widened;
    i64 padded = round_up(op->depth, STEP), rows = p->rows, pitch = p->pitch, a_pitch = p->a_pitch;
    for (i64 k = 0; k == 0 || k < padded; k += DEPTH) {
        i64 depth = MIN(DEPTH, padded - k);
        for (i64 j = 0; j < p->width; j += PANEL) {
            Panel panel = panel_at(op, packed, p->column + j);
            const Item *a = p->a + k, *b = panel_items(widened, panel, k, depth);
            u32 *out = p->sums + j;
#define MULTIPLY(n) \
    multiply(out + r * pitch, pitch, a + r * a_pitch, a_pitch, b, panel.width, depth, !k, n)
            i64 r = 0;
            for (; r + ROWS <= rows; r += ROWS) MULTIPLY(ROWS);
            for (; r < rows; r++) MULTIPLY(1);
        }
    }
}

/* Takes the offsets out of the sums, and closes the gaps between their rows. */
static void subtract_offsets(const Patch *p, const qt_op *op, const qt_call *call) {
    u32 offsets[PATCH_COLUMNS] ALIGNED, constants[PATCH_COLUMNS] ALIGNED, *sums = p->sums;
    u32 a_offset = op->a_offset + move_of(op->source, A_SIGNED), depth = (u32)op->depth;
    u32 move = move_of(op->offset_type, true);
    i64 rows = p->rows, width = p->width, pitch = p->pitch;
    EACH(width) {
        offsets[i] = ((const any_u32 *)call->offset)[p->column + i] + move;
        constants[i] = a_offset * (offsets[i] * depth - ((any_u32 *)call->scale)[p->column + i]);
    }
    for (i64 i = width; i % LANES; i++) offsets[i] = constants[i] = 0;
    for (i64 r = 0; r < rows; r++) {
        u32 row_sum = p->row_sums[r];
        EACH_VECTOR(width) {
            Words terms = *(Words *)(constants + at) - *(Words *)(offsets + at) * row_sum;
            *(Words *)(sums + r * width + at) = *(Words *)(sums + r * pitch + at) + terms;
        }
    }
}

/* Writes `n` neighbouring results from `index` on, through the stage if there is one. */
static void store_results(const qt_op *op, qt_call *call, const u32 *sums, i64 index, i64 n) {
    if (!call->table) {
        memcpy((any_i32 *)call->out + index, sums, n * sizeof(i32));
        return;
    }
    for (i64 at = 0; at < n; at += STRIP)
        stage_strip(address(call->out, op->target, index + at), op, call, (const i32 *)sums + at,
                    index + at, MIN(STRIP, n - at), NO_TRAFFIC);
}

/* `packed` and the columns' sums in `scale` are as pack_chunk left them, and `offset` holds B's
 * offsets as int32. `table` is the stage's, if there is one. */
i32 product_chunk(const qt_op *op, qt_call *call) {
    i64 depth = op->depth, columns = op->columns, all_rows = call->count / columns;
    Patch p = {.pitch = MIN(PATCH_COLUMNS, round_up(columns, PANEL))};
    /* Long rows lie an odd multiple of 64 items apart, so that they share no cache set. */
    p.a_pitch = depth > SHORT_ROW ? round_up(depth, 64) | 64 : depth;
    i64 most = MIN(all_rows, PATCH_ROWS), sums_size = round_up(most * p.pitch + LANES, 16);
    i64 a_size = round_up(most * p.a_pitch + STEP, 64);
    p.sums = qt_allocate(sums_size * sizeof(u32) + a_size * sizeof(Item));
    if (!p.sums) return -1;
    p.a = (Item *)(p.sums + sums_size);
    uint8_t flip = (uint8_t)move_of(op->source, true) ^ (A_SIGNED ? 0 : 0x80);

    for (i64 top = 0; top < all_rows; top += PATCH_ROWS) {
        p.rows = MIN(PATCH_ROWS, all_rows - top);
        load_rows(&p, (const uint8_t *)call->data + top * depth, depth, flip);
        for (p.column = 0; p.column < columns; p.column += PATCH_COLUMNS) {
            p.width = MIN(PATCH_COLUMNS, columns - p.column);
            multiply_patch(&p, op, call->packed);
            subtract_offsets(&p, op, call);
            /* A patch of whole rows is one stretch of the output, however short they are. */
            i64 joined = p.width == columns ? p.rows : 1;
            for (i64 r = 0; r < p.rows; r += joined) {
                i64 index = (top + r) * columns + p.column;
                store_results(op, call, p.sums + r * p.width, index, joined * p.width);
            }
        }
    }
    qt_free(p.sums);
    return 0;
}
