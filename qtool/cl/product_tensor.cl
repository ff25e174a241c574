/* The product on NVIDIA's tensor cores, through inline PTX (compute capability 8.0 and later).
 *
 * Each warp sums 64 x 64 values with mma.m16n8k32. Slices of SLICE_DEPTH bytes of both operands
 * reach local memory by cp.async, SLICES - 1 ahead of their use. */

#define SLICES 3
#define PIECES (SLICE_DEPTH / 16) /* of 16 bytes, in a line of a slice */
#define STEPS (SLICE_DEPTH / 32)
#define SLICE_BYTES ((PATCH_ROWS + PATCH_COLUMNS) * SLICE_DEPTH)
#define LINES_AT_ONCE (GROUP_SIZE / PIECES)

/* Where a piece of a line lies. The XOR spreads any eight neighbouring lines over all banks. */
QT_INLINE uint place(uint line, uint piece) {
    return line * SLICE_DEPTH + (piece ^ line / (8 / PIECES) % PIECES) * 16;
}

/* The column of B that goes in a line. mma gives a lane two columns of every eight: with this
 * order, a lane's sixteen are neighbours. */
QT_INLINE uint column_in(uint line) { return (line & ~62u) | (line & 6) << 3 | (line & 56) >> 2; }

QT_INLINE void copy_async(uint to, global const uchar *from) {
    __asm__ volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(to), "l"(from) : "memory");
}

QT_INLINE void load_matrices(uint *to, uint from) {
    __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(from)
                     : "memory");
}

#define MMA(types) \
    __asm__ volatile("mma.sync.aligned.m16n8k32.row.col.s32." types ".s32 " \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                     : "+r"(upper[0]), "+r"(upper[1]), "+r"(lower[0]), "+r"(lower[1]) \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

QT_INLINE void multiply_add(uint *upper, uint *lower, const uint *a, const uint *b) {
    if (A_TYPE.kind == QT_INT && B_TYPE.kind == QT_INT) MMA("s8.s8");
    else if (A_TYPE.kind == QT_INT) MMA("s8.u8");
    else if (B_TYPE.kind == QT_INT) MMA("u8.s8");
    else MMA("u8.u8");
}

/* Start this work-item's part of the copy of a slice, if there is such a slice. */
QT_INLINE void fetch(uint to, global const uchar *a, global const uchar *b, uint first,
                     uint depth) {
    if (first < depth) {
        UNROLLED(i, PATCH_ROWS / LINES_AT_ONCE)
            copy_async(to + i * LINES_AT_ONCE * SLICE_DEPTH,
                       a + first + (size_t)i * LINES_AT_ONCE * depth);
        UNROLLED(i, PATCH_COLUMNS / LINES_AT_ONCE)
            copy_async(to + (PATCH_ROWS + i * LINES_AT_ONCE) * SLICE_DEPTH,
                       b + first + (size_t)column_in(i * LINES_AT_ONCE) * depth);
    }
    __asm__ volatile("cp.async.commit_group;" : : : "memory");
}

/* Wait until the oldest slice under way is there, and all warps have read the one before. */
QT_INLINE void await_slice(void) {
    __asm__ volatile("cp.async.wait_group %0;" : : "n"(SLICES - 2) : "memory");
    barrier(CLK_LOCAL_MEM_FENCE);
}

typedef struct {
    uint a[4][4], b[4][4];
} Fragments;

QT_INLINE void load_fragments(Fragments *to, uint slice, uint a_place, uint b_place, int step) {
    UNROLLED(i, 4) {
        load_matrices(to->a[i], slice + (a_place ^ step * 32) + i * 16 * SLICE_DEPTH);
        load_matrices(to->b[i], slice + (b_place ^ step * 32) + i * 16 * SLICE_DEPTH);
    }
}

KERNEL product_tensor(PRODUCT_ARGUMENTS) {
    local uint4 slices[SLICES * SLICE_BYTES / 16] __attribute__((aligned(128)));
    uint item = get_local_id(0), lane = item % 32, warp = item / 32, depth = problem.padded_depth;
    uint down = warp / (PATCH_COLUMNS / 64) * 64, across = warp % (PATCH_COLUMNS / 64) * 64;
    uint top = get_group_id(1) * PATCH_ROWS, left = get_group_id(0) * PATCH_COLUMNS;
    uint base = (uint)(size_t)slices, line = item / PIECES, piece = item % PIECES;

    uint to = base + place(line, piece);
    global const uchar *a_from = a + (size_t)(top + line) * depth + piece * 16;
    global const uchar *b_from = b + (size_t)(left + column_in(line)) * depth + piece * 16;
    uint a_place = place(down + lane % 16, lane / 16);
    uint b_place = place(PATCH_ROWS + across + lane / 16 * 8 + lane % 8, lane / 8 % 2);

    uint raw[8][WIDTH] = {{0}}, reading = 0, writing = (SLICES - 1) * SLICE_BYTES;
    Fragments fragments[2];
    UNROLLED(i, SLICES - 1) fetch(to + i * SLICE_BYTES, a_from, b_from, i * SLICE_DEPTH, depth);
    await_slice();
    load_fragments(fragments, base, a_place, b_place, 0);
    for (uint first = 0; first < depth; first += SLICE_DEPTH) {
        UNROLLED(step, STEPS) {
            if (step == 0)
                fetch(to + writing, a_from, b_from, first + (SLICES - 1) * SLICE_DEPTH, depth);
            if (step == STEPS - 1) {
                await_slice();
                writing = reading;
                reading = reading == (SLICES - 1) * SLICE_BYTES ? 0 : reading + SLICE_BYTES;
            }
            load_fragments(fragments + (step + 1) % 2, base + reading, a_place, b_place,
                           (step + 1) % STEPS);
            const Fragments *now = fragments + step % 2;
            UNROLLED(i, 4)
                UNROLLED(j, 8)
                    multiply_add(raw[2 * i] + 2 * j, raw[2 * i + 1] + 2 * j, now->a[i],
                                 now->b[j / 2] + j % 2 * 2);
        }
    }

    uint counts[COUNTERS] = {0}, column = left + across + lane % 4 * WIDTH;
    if (column < problem.columns) {
        Epilogue epilogue = load_epilogue(column, PASS_ON);
        UNROLLED(i, 8)
            counts[SATURATED] +=
                finish(raw[i], top + down + 8 * i + lane / 4, column, &epilogue, PASS_ON);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    add_counts(totals, (local uint *)slices, counts);
}
