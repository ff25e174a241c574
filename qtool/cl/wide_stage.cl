/* requantize-gemm on int64 accumulators. */

KERNEL wide_stage(global const long *data, RESULT_ARGUMENTS) {
    local uint sums[COUNTERS];
    uint counts[COUNTERS] = {0}, index = get_global_id(0);
    if (index < count) counts[SATURATED] = store_result(data[index], 1, index, RESULT_NAMES);
    add_counts(totals, sums, counts);
}
