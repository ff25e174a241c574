/* Floats to ggml's blocks, one for each work-item. With no importance, `columns` is 0. */

QT_INLINE void load_block(global const uchar *data, uint start, int size, Input *in, uint *nans) {
    in->largest = 0.0f;
    for (int at = 0; at < size; at += WIDTH) {
        Vector vector = load_vector(data, start + at, SOURCE.bits);
        UNROLLED(k, WIDTH) {
            float x = get_float(&vector, k, SOURCE);
            *nans += x != x;
            in->x[at + k] = x == x ? x : 0.0f;
            in->largest = greater(fabs(x), in->largest);
        }
    }
}

QT_INLINE void add_sub_block(Errors *errors, const float *x, const float *misses) {
    EACH_VALUE(v, SUB_BLOCK / WIDTH) {
        add_vector(&errors->signal, x + v * WIDTH);
        add_vector(&errors->noise, misses + v * WIDTH);
    }
}

/* In `output`, each square counts as much as its column's importance. */
QT_INLINE void measure(constant GgmlType *t, const Input *in, const Block *block, Errors *errors,
                       Errors *output) {
    for (int s = 0; s * SUB_BLOCK < t->size; s++) {
        const float *x = in->x + s * SUB_BLOCK;
        float misses[SUB_BLOCK];
        restore(t, block, s, SUB_BLOCK, misses);
        EACH_VALUE(i, SUB_BLOCK) misses[i] -= x[i];
        add_sub_block(errors, x, misses);
        if (!in->weighted) continue;
        float weighted[SUB_BLOCK];
        EACH_VALUE(i, SUB_BLOCK) {
            float weight = sqrt(in->importance[s * SUB_BLOCK + i]);
            weighted[i] = weight * x[i], misses[i] *= weight;
        }
        add_sub_block(output, weighted, misses);
    }
}

KERNEL ggml_encode(global const uchar *data, uint blocks, constant GgmlType *t, uint columns,
                   global const float *importance, global const float *row_means, uint stats,
                   global uchar *out, global uint *totals, global Errors *partials) {
    local uint sums[COUNTERS];
    local Errors of_group[2][GROUP_SIZE];
    uint counts[COUNTERS] = {0}, index = get_global_id(0), start = index * t->size;
    Errors errors = {{0.0f, 0.0f}, {0.0f, 0.0f}}, output = errors;
    if (index < blocks) {
        Input in;
        load_block(data, start, t->size, &in, counts + NANS);
        in.weighted = columns > 0;
        if (in.weighted) {
            importance += start % columns;
            for (int i = 0; i < t->size; i++) in.importance[i] = importance[i];
            if (t->by_row) in.mean = row_means[start / columns];
        }
        Block block;
        counts[UNFIT] = encode(t, METHOD, SUB_BLOCK, &in, &block);
        if (stats) measure(t, &in, &block, &errors, &output);

        uint words[GGML_WORDS];
        join(t, &block, words);
        for (int i = 0; i < t->length; i++) out[index * t->length + i] = words[i / 4] >> i % 4 * 8;
    }
    add_counts(totals, sums, counts);
    store_errors(partials, of_group[0], errors);
    store_errors(partials + get_num_groups(0), of_group[1], output);
}
