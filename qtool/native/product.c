/* The 8-bit matrix product.
 *
 * Both operands are moved by 128 where the instruction wants the other signedness, and their
 * offsets with them. The offsets then come out of the sum, all in wrapping 32-bit arithmetic:
 *     sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b - zb) - zb * sum(a) */
#include <stdlib.h>

#include "dot.h"
#include "stage.h"

#define PANEL (VECTORS * LANES)          /* columns of B that the micro-kernel takes */
#define DEPTH (2048 / (i64)sizeof(Item)) /* steps of K at a time: a panel stays in L1 or L2 */
#define BLOCK_ROWS 128                   /* with DEPTH, a block of A stays in L2 */
#define BLOCK_COLUMNS 256

static i64 round_up(i64 n, i64 unit) { return (n + unit - 1) / unit * unit; }

/* Packed B: panels of [K / GROUP][PANEL][GROUP] items, padded with 0, and two terms per column. */
typedef struct {
    i64 depth, columns;
    Item *panels;
    any_u32 *offset, *constant;
} Packed;

static Packed packed_at(const qt_op *op, const void *memory) {
    i64 depth = round_up(op->depth, GROUP), columns = round_up(op->columns, PANEL);
    Item *panels = (Item *)((char *)memory + (-(uintptr_t)memory & 63));
    any_u32 *terms = (any_u32 *)(panels + depth * columns);
    return (Packed){depth, columns, panels, terms, terms + columns};
}

i64 run_packed_size(const qt_op *op, qt_call *call) {
    (void)call;
    return 64 + round_up(op->columns, PANEL) *
                    (round_up(op->depth, GROUP) * sizeof(Item) + 2 * sizeof(u32));
}

/* What to add to a type's values to make them signed, or unsigned. In 8 bits that flips the top
 * one. */
static i32 move_of(qt_type t, bool to_signed) {
    return (t.kind == QT_INT) == to_signed ? 0 : to_signed ? -128 : 128;
}

/* One group of a panel, from `depth` x `width` values of B that are the given steps apart. */
QT_INLINE void pack_group(Item *restrict group, const uint8_t *restrict b, i64 k_step,
                          i64 column_step, i64 depth, i64 width, uint8_t flip) {
    if (depth < GROUP || width < PANEL) memset(group, 0, PANEL * GROUP * sizeof(Item));
    VECTORISED for (i64 j = 0; j < width; j++) for (i64 k = 0; k < depth; k++)
        group[j * GROUP + k] = (int8_t)(b[k * k_step + j * column_step] ^ flip);
}

static void pack_panel(Item *panel, const qt_op *op, const uint8_t *b, i64 column, i64 from, i64 to,
                       uint8_t flip) {
    i64 width = MIN(PANEL, op->columns - column), depth = op->depth, columns = op->columns;
    for (i64 k = from; k < to; k += GROUP) {
        Item *group = panel + k * PANEL;
        bool whole = width == PANEL && k + GROUP <= depth;
        if (op->b_transposed && whole)
            pack_group(group, b + column * depth + k, 1, depth, GROUP, PANEL, flip);
        else if (op->b_transposed)
            pack_group(group, b + column * depth + k, 1, depth, MIN(GROUP, depth - k), width, flip);
        else if (whole) pack_group(group, b + k * columns + column, columns, 1, GROUP, PANEL, flip);
        else
            pack_group(group, b + k * columns + column, columns, 1, MIN(GROUP, depth - k), width,
                       flip);
    }
}

/* Packs the columns [start, start + count) of B, which is `data`, into `out`; `start` is a multiple
 * of 64. `offset` holds B's offsets as int32. */
i64 run_pack(const qt_op *op, qt_call *call) {
    Packed b = packed_at(op, call->out);
    i32 move = move_of(op->offset_type, true);
    u32 a_offset = op->a_offset + move_of(op->source, A_SIGNED);
    i64 stop = call->start + call->count, band = op->b_transposed ? b.depth : 32;
    /* Bands of rows keep the reads of a row-major B within a few pages. */
    for (i64 k = 0; k < b.depth; k += band)
        for (i64 column = call->start; column < stop; column += PANEL)
            pack_panel(b.panels + column * b.depth, op, call->data, column, k,
                       MIN(k + band, b.depth), (uint8_t)move);

    Item ones[GROUP];
    for (int k = 0; k < GROUP; k++) ones[k] = 1;
    for (i64 column = call->start; column < stop; column += LANES) {
        const Item *panel = b.panels + column / PANEL * PANEL * b.depth + column % PANEL * GROUP;
        Sums sums = {0};
        for (i64 k = 0; k < b.depth; k += GROUP)
            sums = dot(sums, load_a(ones), load_b(panel + k * PANEL));
        for (i64 j = column; j < column + LANES; j++) {
            b.offset[j] = j < stop ? ((const any_i32 *)call->offset)[j] + move : 0;
            b.constant[j] = a_offset * (b.offset[j] * (u32)op->depth - sums[j - column]);
        }
    }
    return 0;
}

/* Copies a row of A as the instruction wants it, padded with 0 to `depth`. Returns its sum. */
static u32 pack_row(Item *restrict row, const uint8_t *restrict a, i64 n, i64 depth, uint8_t flip) {
    u32 sum = 0;
    for (i64 k = 0; k < n; k++) {
        row[k] = (int8_t)(a[k] ^ flip);
        sum += A_SIGNED ? (u32)(int8_t)(a[k] ^ flip) : (uint8_t)(a[k] ^ flip);
    }
    memset(row + n, 0, (depth - n) * sizeof(Item));
    return sum;
}

/* The micro-kernel: adds `rows` rows of A times a panel to `out`, or with `first`, sets it. */
QT_INLINE void multiply(u32 *out, const Item *a, i64 stride, const Item *panel, i64 depth,
                        bool first, int rows) {
    Sums sums[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] =
        first ? (Sums){0} : ((Sums *)(out + r * BLOCK_COLUMNS))[v];
    for (i64 k = 0; k < depth; k += GROUP) {
        Operand b[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) b[v] =
            load_b(panel + k * PANEL + v * LANES * GROUP);
        UNROLLED for (int r = 0; r < rows; r++) {
            Operand row = load_a(a + r * stride + k);
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = dot(sums[r][v], row, b[v]);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++)((Sums *)(out + r * BLOCK_COLUMNS))[v] =
            sums[r][v];
}

static void multiply_block(u32 *sums, const Item *a, i64 stride, i64 rows, Packed b, i64 column,
                           i64 width) {
    for (i64 k = 0; k == 0 || k < b.depth; k += DEPTH) {
        i64 depth = MIN(DEPTH, b.depth - k);
        for (i64 j = 0; j < width; j += PANEL) {
            const Item *panel = b.panels + (column + j) * b.depth + k * PANEL;
            i64 r = 0;
            for (; r + ROWS <= rows; r += ROWS)
                multiply(sums + r * BLOCK_COLUMNS + j, a + r * stride + k, stride, panel, depth,
                         k == 0, ROWS);
            for (; r < rows; r++)
                multiply(sums + r * BLOCK_COLUMNS + j, a + r * stride + k, stride, panel, depth,
                         k == 0, 1);
        }
    }
}

/* `packed` is what run_pack wrote. `table` is the stage's, if there is one. */
i64 run_product(const qt_op *op, qt_call *call) {
    Packed b = packed_at(op, call->packed);
    i64 all_rows = call->count / op->columns, most = MIN(all_rows, BLOCK_ROWS);
    i64 stride = round_up(b.depth, 64) | 64; /* an odd multiple, so that rows share no cache set */
    u32 *sums = aligned_alloc(64, most * (BLOCK_COLUMNS * sizeof(u32) + stride * sizeof(Item)));
    if (!sums) return -1;
    Item *a = (Item *)(sums + most * BLOCK_COLUMNS);
    uint8_t flip = (uint8_t)move_of(op->source, true) ^ (A_SIGNED ? 0 : 0x80);
    u32 row_sums[BLOCK_ROWS];

    for (i64 top = 0; top < all_rows; top += BLOCK_ROWS) {
        i64 rows = MIN(BLOCK_ROWS, all_rows - top);
        for (i64 r = 0; r < rows; r++)
            row_sums[r] =
                pack_row(a + r * stride, (const uint8_t *)call->data + (top + r) * op->depth,
                         op->depth, b.depth, flip);
        for (i64 column = 0; column < op->columns; column += BLOCK_COLUMNS) {
            i64 width = MIN(BLOCK_COLUMNS, op->columns - column);
            multiply_block(sums, a, stride, rows, b, column, width);
            for (i64 r = 0; r < rows; r++) {
                u32 *row = sums + r * BLOCK_COLUMNS, row_sum = row_sums[r];
                i64 index = (top + r) * op->columns + column;
                const any_u32 *constant = b.constant + column, *offset = b.offset + column;
                EACH_VECTOR(width) EACH_LANE row[i] += constant[i] - offset[i] * row_sum;
                if (call->table) stage_tile(op, call, (i32 *)row, index, width, stay_at(row));
                else memcpy((any_i32 *)call->out + index, row, width * sizeof(i32));
            }
        }
    }
    free(sums);
    return 0;
}
