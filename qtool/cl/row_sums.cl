/* The sum of each row of a padded matrix of SOURCE, for a product's zero points. */

KERNEL row_sums(global const uchar *matrix, uint rows, uint depth, global int *out) {
    local int sums[GROUP_SIZE / TEAM];
    uint team = get_local_id(0) / TEAM, member = get_local_id(0) % TEAM,
         row = get_global_id(0) / TEAM;
    uint sum = 0;
    for (uint start = member * WIDTH; row < rows && start < depth; start += TEAM * WIDTH) {
        Vector in = load_vector(matrix + (size_t)row * depth, start, 8);
        UNROLLED(k, WIDTH) sum += get(&in, k, SOURCE);
    }
    if (member == 0) sums[team] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    atomic_add(sums + team, sum);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (member == 0 && row < rows) out[row] = sums[team];
}
