/* The one entry to the searches of ggml_methods.h and ggml_grids.h, for both fast devices. */

#define TOO_LARGE 0x1p30f

/* Chooses a block's fields, and returns whether it is unfit. `method` and `n` are the type's: they
 * come apart from it so that they can be constants. */
QT_INLINE Mask encode(TABLE GgmlType *t, i32 method, i32 n, Input *in, Block *block) {
    if (in->weighted && t->spread && !t->by_row)
        in->mean = divide((float)t->spread * sum_of_squares(in->x, t->size), (float)t->size);
    block->scale = block->min = bits_of(splat(0));
    if (method == BYTES) bytes(in, block);
    if (method == CENTRED) centred(t, in, block);
    if (method == WITH_MIN) with_min(t, in, block);
    if (method == K_WITH_MIN) k_with_min(t, in, n, block);
    if (method == THREE_BITS) three_bits(t, in, block);
    if (method == SIX_BITS) six_bits(t, in, block);
    if (method == UNEVEN) uneven(t, in, block);
    if (method == POWER_OF_TWO) power_of_two(t, in, block);
    if (method == GRID) grid(t, in, n, block);
    Mask beyond_half = ((block->scale & 0x7c00) == 0x7c00) | ((block->min & 0x7c00) == 0x7c00);
    return beyond_half | (in->largest >= TOO_LARGE);
}
