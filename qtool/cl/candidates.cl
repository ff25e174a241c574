/* From each block's range, the float32 parameters of each [candidate, block] for `costs`. */

KERNEL candidates(global const float *ranges, uint blocks, global const float *ratios,
                  Encoding encoding, global float *scales, global float *offsets) {
    size_t block = get_global_id(0), candidate = get_global_id(1);
    if (block >= blocks) return;
    qt_fit fit = choose(ranges[block], ranges[blocks + block], ratios[candidate], encoding);
    scales[candidate * blocks + block] = fit.unfit ? INFINITY : fit.scale;
    offsets[candidate * blocks + block] = fit.offset;
}
