/* What the library exports. */
#include "core.h"

#include <fenv.h>
#include <string.h>
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define HAS __builtin_cpu_supports

i64 qt_streamed_from = INT64_MAX, qt_in_order = 0;

#ifdef __AVX2__
/* Skylake's Xeons, the only CPUs with AVX-512 but not its VBMI, are slower past the cache. */
__attribute__((constructor)) static void choose_stores(void) {
    __builtin_cpu_init();
    if (!HAS("avx512f") || HAS("avx512vbmi")) qt_streamed_from = 1 << 21;
    qt_in_order = __builtin_cpu_is("amd") != 0;
}
#endif

i32 qt_execute(i32 routine, const qt_op *op, qt_call *call) {
    static qt_routine *const routines[] = {
        [QT_CAST] = cast_chunk,
        [QT_QUANTIZE] = quantize_chunk,
        [QT_DEQUANTIZE] = dequantize_chunk,
        [QT_RANGES] = ranges_chunk,
        [QT_COSTS] = costs_chunk,
        [QT_HISTOGRAM] = histogram_chunk,
        [QT_STAGE] = stage_chunk,
        [QT_PACK] = pack_chunk,
        [QT_PRODUCT] = product_chunk,
        [QT_GGML_ENCODE] = ggml_encode_chunk,
        [QT_GGML_DECODE] = ggml_decode_chunk,
        [QT_WIDE_STAGE] = wide_stage_chunk,
        [QT_PACK_FILTERS] = pack_filters_chunk,
        [QT_CONVOLVE] = convolve_chunk,
        [QT_ROUND_TILE] = round_tile_chunk,
        [QT_GRID_TILE] = grid_tile_chunk,
        [QT_LOOK_UP] = look_up_chunk,
    };
    /* Other libraries in the process may have set flush-to-zero or another rounding mode. */
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    i32 result =
        (routine == QT_QUANTIZE && op->candidates ? fit_chunk : routines[routine])(op, call);
    fesetenv(&callers);
    return result;
}

i32 qt_supports(const char *isa) {
#if defined(__x86_64__)
    /* Every CPU with these three has F16C, for which not every compiler has a test. */
    if (!strcmp(isa, "avx2")) return HAS("avx2") && HAS("fma") && HAS("bmi2");
    i32 avx512 = HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
    if (!strcmp(isa, "avx512")) return avx512;
    if (!strcmp(isa, "avx512-vnni")) return avx512 && HAS("avx512vnni");
#elif defined(__aarch64__) && defined(__linux__)
    if (!strcmp(isa, "neon-dot")) return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__aarch64__) && defined(__APPLE__)
    if (!strcmp(isa, "neon-dot")) return 1;
#endif
    return !strcmp(isa, "baseline") || !strcmp(isa, "neon");
}
