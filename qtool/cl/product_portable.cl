/* The portable product. A work-group brings its patch's rows of A and B through local memory, in
 * slices of SLICE_DEPTH bytes. Each of its work-items keeps WIDTH x WIDTH sums. */

#define WORDS (SLICE_DEPTH / 4)
#define ACROSS (PATCH_COLUMNS / WIDTH)

QT_INLINE int4 unpack(uint word, qt_type t) {
    return t.kind == QT_INT ? convert_int4(as_char4(word)) : convert_int4(as_uchar4(word));
}

KERNEL product_portable(PRODUCT_ARGUMENTS) {
    local uint sums[COUNTERS], a_slice[WORDS][PATCH_ROWS + 1], b_slice[WORDS][PATCH_COLUMNS + 1];
    uint counts[COUNTERS] = {0}, raw[WIDTH][WIDTH] = {{0}};
    uint item = get_local_id(0), down = item / ACROSS * WIDTH, across = item % ACROSS * WIDTH;
    uint top = get_group_id(1) * PATCH_ROWS, left = get_group_id(0) * PATCH_COLUMNS;
    size_t pitch = problem.padded_depth / 4;

    for (uint first = 0; first < pitch; first += WORDS) {
        global const uint *a_from = (global const uint *)a + top * pitch + first;
        global const uint *b_from = (global const uint *)b + left * pitch + first;
        for (uint i = item; i < PATCH_ROWS * WORDS; i += GROUP_SIZE)
            a_slice[i % WORDS][i / WORDS] = a_from[i / WORDS * pitch + i % WORDS];
        for (uint i = item; i < PATCH_COLUMNS * WORDS; i += GROUP_SIZE)
            b_slice[i % WORDS][i / WORDS] = b_from[i / WORDS * pitch + i % WORDS];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int word = 0; word < WORDS; word++) {
            UNROLLED(i, WIDTH)
                UNROLLED(j, WIDTH) {
                    int4 p = unpack(a_slice[word][down + i], A_TYPE) *
                             unpack(b_slice[word][across + j], B_TYPE);
                    raw[i][j] += p.x + p.y + p.z + p.w;
                }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (left + across < problem.columns) {
        Epilogue epilogue = load_epilogue(left + across, PASS_ON);
        UNROLLED(i, WIDTH)
            counts[SATURATED] += finish(raw[i], top + down + i, left + across, &epilogue, PASS_ON);
    }
    add_counts(totals, sums, counts);
}
