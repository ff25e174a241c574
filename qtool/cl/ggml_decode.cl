/* ggml's blocks to floats, one for each work-item. */

KERNEL ggml_decode(global const uchar *data, uint blocks, constant GgmlType *t, global uchar *out,
                   global uint *totals) {
    local uint sums[COUNTERS];
    uint counts[COUNTERS] = {0}, index = get_global_id(0);
    if (index < blocks) {
        uint words[GGML_WORDS];
        data += (size_t)index * t->length;
        for (int i = 0; 4 * i < t->length; i++) words[i] = as_uint(vload4(i, data));
        Block block;
        split(t, words, &block);
        for (int s = 0; s * SUB_BLOCK < t->size; s++) {
            float values[SUB_BLOCK];
            restore(t, &block, s, SUB_BLOCK, values);
            EACH_VALUE(v, SUB_BLOCK / WIDTH) {
                Vector vector;
                UNROLLED(k, WIDTH) {
                    int overflowed;
                    uint code = qt_cast_float(values[v * WIDTH + k], TARGET, 1, 0, &overflowed);
                    put(&vector, k, code, TARGET.bits);
                    counts[SATURATED] += overflowed;
                }
                store_vector(out, index * t->size + s * SUB_BLOCK + v * WIDTH, &vector,
                             TARGET.bits);
            }
        }
    }
    add_counts(totals, sums, counts);
}
