/* Loads, stores and counters, for any type.
 *
 * A vector is WIDTH neighbouring values, which move in accesses of up to 16 bytes. A work-item
 * takes VECTORS of them, a work-group's width apart, and loads all before it uses the first. Device
 * buffers are padded, so the last vector is read and written whole. */

#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void
#define UNROLLED(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)

/* The stored bits of a vector. Indices are constants once unrolled, so this lives in registers. */
typedef struct {
    uint word[2 * WIDTH];
} Vector;

/* The place in the chunk of this work-item's vector v. */
QT_INLINE uint vector_start(int v) {
    return (((uint)get_group_id(0) * VECTORS + v) * GROUP_SIZE + (uint)get_local_id(0)) * WIDTH;
}

/* Where to load vector v from. Past the chunk's end it repeats the last, which saves a branch. */
QT_INLINE uint load_start(int v, uint count) {
    return RAGGED ? min(vector_start(v), (count - 1) / WIDTH * WIDTH) : vector_start(v);
}

/* Whether value k of a vector is in the chunk. Unless it is RAGGED, all that are visited are. */
QT_INLINE int is_live(uint start, int k, uint count) { return !RAGGED || k < (int)(count - start); }

QT_INLINE Vector load_vector(global const uchar *data, uint start, int bits) {
    Vector vector;
    uint at = start / WIDTH;
    /* A chunk has up to 2^30 values, so the place of a packed one's bits fits in a uint. */
    if (WIDTH * bits < 8) vector.word[0] = data[start * bits / 8] >> start * bits % 8;
    if (WIDTH * bits == 8) vector.word[0] = data[at];
    if (WIDTH * bits == 16) vector.word[0] = ((global const ushort *)data)[at];
    if (WIDTH * bits == 32) vector.word[0] = ((global const uint *)data)[at];
    if (WIDTH * bits == 64) {
        uint2 pair = ((global const uint2 *)data)[at];
        vector.word[0] = pair.x, vector.word[1] = pair.y;
    }
    UNROLLED(i, WIDTH * bits / 128) {
        uint4 quad = ((global const uint4 *)data + (size_t)at * (WIDTH * bits / 128))[i];
        vector.word[4 * i] = quad.x, vector.word[4 * i + 1] = quad.y;
        vector.word[4 * i + 2] = quad.z, vector.word[4 * i + 3] = quad.w;
    }
    return vector;
}

QT_INLINE void store_vector(global uchar *out, uint start, const Vector *vector, int bits) {
    const uint *word = vector->word;
    uint at = start / WIDTH;
    if (WIDTH * bits == 8) out[at] = word[0];
    if (WIDTH * bits == 16) ((global ushort *)out)[at] = word[0];
    if (WIDTH * bits == 32) ((global uint *)out)[at] = word[0];
    if (WIDTH * bits == 64) ((global uint2 *)out)[at] = (uint2)(word[0], word[1]);
    UNROLLED(i, WIDTH * bits / 128) {
        uint4 quad = (uint4)(word[4 * i], word[4 * i + 1], word[4 * i + 2], word[4 * i + 3]);
        ((global uint4 *)out + (size_t)at * (WIDTH * bits / 128))[i] = quad;
    }
}

/* Value k of a vector, of 32 bits or fewer; sign-extended if its type is a signed integer. */
QT_INLINE int get(const Vector *vector, int k, qt_type t) {
    uint top = vector->word[k * t.bits / 32] << (32 - t.bits - k * t.bits % 32);
    return t.kind == QT_INT ? (int)top >> (32 - t.bits) : (int)(top >> (32 - t.bits));
}

QT_INLINE ulong get_wide(const Vector *vector, int k) {
    return upsample(vector->word[2 * k + 1], vector->word[2 * k]);
}

/* Set value k of a vector to the low bits of `value`. Values must be put in order. */
QT_INLINE void put(Vector *vector, int k, ulong value, int bits) {
    int word = k * bits / 32, shift = k * bits % 32;
    uint field = bits < 32 ? (uint)value & ((1u << bits) - 1) : (uint)value;
    vector->word[word] = shift ? vector->word[word] | field << shift : field;
    if (bits == 64) vector->word[word + 1] = value >> 32;
}

/* One item of an array of a type of 8 to 32 bits, as `get` gives it. */
QT_INLINE int load_one(global const uchar *data, uint at, qt_type t) {
    if (t.bits == 32) return ((global const int *)data)[at];
    if (t.bits == 8) return t.kind == QT_INT ? (char)data[at] : data[at];
    return t.kind == QT_INT ? ((global const short *)data)[at] : ((global const ushort *)data)[at];
}

QT_INLINE void store_one(global uchar *out, uint at, uint value, int bits) {
    if (bits == 8) out[at] = value;
    if (bits == 16) ((global ushort *)out)[at] = value;
    if (bits == 32) ((global uint *)out)[at] = value;
}

/* Value k of a vector as a float32: exact, except that wider types are rounded to nearest. */
QT_INLINE float get_float(const Vector *vector, int k, qt_type t) {
#if HAS_FLOAT64
    if (t.bits == 64) return (float)as_double(get_wide(vector, k));
#endif
    return qt_is_float(t) ? widen(get(vector, k, t), t) : (float)get(vector, k, t);
}

/* Python's Loading: the scale and offset serve input that is itself quantized. */
typedef struct {
    float scale, offset;
} Loading;

#ifdef SOURCE_QUANTIZED
QT_INLINE float get_input(const Vector *vector, int k, Loading loading) {
    float x = get_float(vector, k, SOURCE);
    return SOURCE_QUANTIZED ? qt_dequantize(x, loading.scale, loading.offset, 0) : x;
}
#endif

/* The counts of Python's Tally, in this order. */
enum { SATURATED, NANS, UNFIT, SUBNORMAL, COUNTERS };

/* The counters that a work-item looks after. `turn` shows the compiler that this is no loop unless
 * the work-group is tiny: a real loop slows the tensor cores' product. */
#define FOR_OWN_COUNTERS(i, item) \
    for (uint i = item, turn = 0; turn * GROUP_SIZE < COUNTERS && i < COUNTERS; \
         turn++, i += GROUP_SIZE)

/* Add every work-item's counts to the totals, with at most one global atomic each per group.
 * Atomics on one cache line take turns, so the host adds up several sets of totals. */
QT_INLINE void add_counts(global uint *totals, local uint *sums, const uint *counts) {
    uint item = get_local_id(0);
    FOR_OWN_COUNTERS(i, item) sums[i] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLLED(i, COUNTERS)
        if (counts[i]) atomic_add(sums + i, counts[i]);
    barrier(CLK_LOCAL_MEM_FENCE);
    totals += get_group_id(0) % TOTAL_SETS * TOTAL_PITCH;
    FOR_OWN_COUNTERS(i, item)
        if (sums[i]) atomic_add(totals + i, sums[i]);
}

/* Where the device has instructions for it, set `out` to the codes of a vector of floats. Returns
 * whether it did, and all were within the type's range. */
QT_INLINE int narrow_vector(Vector *out, const float *x, qt_type t) {
    if (!narrows_in_pairs(t)) return 0;
    int within = 1;
    UNROLLED(k, WIDTH) within &= fabs(x[k]) <= qt_highest(t);
    UNROLLED(k, WIDTH / 2) put(out, k, narrow_pair(x[2 * k], x[2 * k + 1], t), 2 * t.bits);
    return within;
}
