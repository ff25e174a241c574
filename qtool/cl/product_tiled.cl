/* The portable product. A work-group takes a square tile through local memory, and each of its
 * work-items RUN x RUN sums. */

#define WORDS (TILE_DEPTH / 4)
#define ACROSS (TILE_COLUMNS / RUN)

QT_INLINE int4 unpack(uint word, qt_type t) {
    return t.kind == QT_INT ? convert_int4(as_char4(word)) : convert_int4(as_uchar4(word));
}

KERNEL product_tiled(PRODUCT_ARGUMENTS) {
    local uint sums[COUNTERS], a_tile[WORDS][TILE_ROWS + 1], b_tile[WORDS][TILE_COLUMNS + 1];
    uint counts[COUNTERS] = {0}, raw[RUN][RUN] = {{0}};
    uint item = get_local_id(0), down = item / ACROSS * RUN, across = item % ACROSS * RUN;
    uint top = get_group_id(1) * TILE_ROWS, left = get_group_id(0) * TILE_COLUMNS;
    size_t pitch = problem.padded_depth / 4;

    for (uint first = 0; first < pitch; first += WORDS) {
        for (uint i = item; i < TILE_ROWS * WORDS; i += GROUP) {
            uint line = i / WORDS, word = i % WORDS;
            a_tile[word][line] = ((global const uint *)a)[(top + line) * pitch + first + word];
            b_tile[word][line] = ((global const uint *)b)[(left + line) * pitch + first + word];
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int word = 0; word < WORDS; word++) {
            UNROLLED(i, RUN) UNROLLED(j, RUN) {
                int4 p = unpack(a_tile[word][down + i], A_TYPE) * unpack(b_tile[word][across + j], B_TYPE);
                raw[i][j] += p.x + p.y + p.z + p.w;
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (left + across < problem.columns) {
        Epilogue epilogue = load_epilogue(left + across, PASS_ON);
        UNROLLED(i, RUN) counts[SATURATED] += finish(raw[i], top + down + i, left + across, &epilogue, PASS_ON);
    }
    add_counts(totals, sums, counts);
}
