/* The mean of each row's squares, which are added by index. A NaN counts as 0. */

KERNEL ggml_row_means(global const uchar *data, uint rows, uint columns, global float *means) {
    uint row = get_global_id(0);
    if (row >= rows) return;
    float sum = 0.0f;
    IN_ORDER(v, columns / WIDTH) {
        Vector vector = load_vector(data, row * columns + v * WIDTH, SOURCE.bits);
        UNROLLED(k, WIDTH) {
            float x = get_float(&vector, k, SOURCE);
            sum += x == x ? x * x : 0.0f;
        }
    }
    means[row] = divide(sum, (float)columns);
}
