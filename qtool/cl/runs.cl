/* Loads, stores and counters, for any type.
 *
 * A run is RUN neighbouring values, which move in accesses of up to 16 bytes. A work-item takes
 * RUNS of them, a work-group's width apart, and loads all before it uses the first. Device buffers
 * are padded, so the last run is read and written whole. */

#define TYPE(kind, bits, exponent_bits, specials) ((qt_type){kind, bits, exponent_bits, specials})
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define UNROLLED(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)

/* The stored bits of a run. Indices are constants once unrolled, so this lives in registers. */
typedef struct { uint word[2 * RUN]; } Run;

QT_INLINE uint run_start(int run) {
    return (((uint)get_group_id(0) * RUNS + run) * GROUP + (uint)get_local_id(0)) * RUN;
}

/* Where to load that run from: one past the chunk's end repeats the last, which saves a branch. */
QT_INLINE uint load_start(int run, uint count) {
    return RAGGED ? min(run_start(run), (count - 1) / RUN * RUN) : run_start(run);
}

/* Whether value k of a run is in the chunk. Unless it is RAGGED, all that are visited are. */
QT_INLINE int is_live(uint start, int k, uint count) { return !RAGGED || k < (int)(count - start); }

QT_INLINE Run load_run(global const uchar *data, uint start, int bits) {
    Run run;
    uint at = start / RUN;
    if (RUN * bits == 4) run.word[0] = data[at / 2] >> at % 2 * 4;
    if (RUN * bits == 8) run.word[0] = data[at];
    if (RUN * bits == 16) run.word[0] = ((global const ushort *)data)[at];
    if (RUN * bits == 32) run.word[0] = ((global const uint *)data)[at];
    if (RUN * bits == 64) {
        uint2 pair = ((global const uint2 *)data)[at];
        run.word[0] = pair.x, run.word[1] = pair.y;
    }
    UNROLLED(i, RUN * bits / 128) {
        uint4 quad = ((global const uint4 *)data + (size_t)at * (RUN * bits / 128))[i];
        run.word[4 * i] = quad.x, run.word[4 * i + 1] = quad.y;
        run.word[4 * i + 2] = quad.z, run.word[4 * i + 3] = quad.w;
    }
    return run;
}

QT_INLINE void store_run(global uchar *out, uint start, const Run *run, int bits) {
    const uint *word = run->word;
    uint at = start / RUN;
    if (RUN * bits == 8) out[at] = word[0];
    if (RUN * bits == 16) ((global ushort *)out)[at] = word[0];
    if (RUN * bits == 32) ((global uint *)out)[at] = word[0];
    if (RUN * bits == 64) ((global uint2 *)out)[at] = (uint2)(word[0], word[1]);
    UNROLLED(i, RUN * bits / 128) {
        uint4 quad = (uint4)(word[4 * i], word[4 * i + 1], word[4 * i + 2], word[4 * i + 3]);
        ((global uint4 *)out + (size_t)at * (RUN * bits / 128))[i] = quad;
    }
}

/* Value k of a run, of 32 bits or fewer; sign-extended if its type is a signed integer. */
QT_INLINE int get(const Run *run, int k, qt_type t) {
    uint top = run->word[k * t.bits / 32] << (32 - t.bits - k * t.bits % 32);
    return t.kind == QT_INT ? (int)top >> (32 - t.bits) : (int)(top >> (32 - t.bits));
}

QT_INLINE ulong get_wide(const Run *run, int k) { return upsample(run->word[2 * k + 1], run->word[2 * k]); }

/* Set value k of a run to the low bits of `value`. Values must be put in order. */
QT_INLINE void put(Run *run, int k, ulong value, int bits) {
    int word = k * bits / 32, shift = k * bits % 32;
    uint field = bits < 32 ? (uint)value & ((1u << bits) - 1) : (uint)value;
    run->word[word] = shift ? run->word[word] | field << shift : field;
    if (bits == 64) run->word[word + 1] = value >> 32;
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

/* Value k of a run as a float32: exact, except that wider types are rounded to nearest. */
QT_INLINE float get_float(const Run *run, int k, qt_type t) {
#if HAS_FLOAT64
    if (t.bits == 64) return (float)as_double(get_wide(run, k));
#endif
    return t.kind == QT_FLOAT ? widen(get(run, k, t), t) : (float)get(run, k, t);
}

/* Python's Source: the scale and offset serve input that is itself quantized. */
typedef struct { float scale, offset; } Source;

#ifdef SOURCE_QUANTIZED
QT_INLINE float get_input(const Run *run, int k, Source source) {
    float x = get_float(run, k, SOURCE);
    return SOURCE_QUANTIZED ? qt_dequantize(x, source.scale, source.offset, 0) : x;
}
#endif

/* The counts of Python's Tally, in this order. */
enum { SATURATED, NANS, UNFIT, SUBNORMAL, COUNTERS };

/* Add every work-item's counts to the totals, with at most one global atomic each per group.
 * Atomics on one cache line take turns, so there are several sets of totals, for the host to add. */
QT_INLINE void add_counts(global uint *totals, local uint *sums, const uint *counts) {
    uint item = get_local_id(0);
    if (item < COUNTERS) sums[item] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLLED(i, COUNTERS) if (counts[i]) atomic_add(sums + i, counts[i]);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < COUNTERS && sums[item])
        atomic_add(totals + get_group_id(0) % TOTAL_SETS * TOTAL_PITCH + item, sums[item]);
}

/* Where the device has instructions for it, set `out` to the codes of a run of floats. Returns
 * whether it did, and all were within the type's range. */
QT_INLINE int narrow_run(Run *out, const float *x, qt_type t) {
    if (!narrows_in_pairs(t)) return 0;
    int within = 1;
    UNROLLED(k, RUN) within &= fabs(x[k]) <= qt_highest(t);
    UNROLLED(k, RUN / 2) put(out, k, narrow_pair(x[2 * k], x[2 * k + 1], t), 2 * t.bits);
    return within;
}
