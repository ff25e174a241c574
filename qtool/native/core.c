/* The entry points. */
#include "core.h"

#include <fenv.h>
#include <string.h>
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

i64 qt_run(i32 kernel, const qt_op *op, qt_call *call) {
    static qt_kernel *const kernels[] = {
        [QT_CAST] = run_cast,
        [QT_QUANTIZE] = run_quantize,
        [QT_DEQUANTIZE] = run_dequantize,
        [QT_RANGES] = run_ranges,
        [QT_COSTS] = run_costs,
        [QT_HISTOGRAM] = run_histogram,
        [QT_STAGE] = run_stage,
        [QT_PACKED_SIZE] = run_packed_size,
        [QT_PACK] = run_pack,
        [QT_PRODUCT] = run_product,
    };
    /* Other libraries in the process may have set flush-to-zero or another rounding mode. */
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    i64 result = (kernel == QT_QUANTIZE && op->candidates ? run_fit : kernels[kernel])(op, call);
    fesetenv(&callers);
#ifdef __AVX2__
    __builtin_ia32_sfence(); /* see store_bytes */
#endif
    return result;
}

i32 qt_supports(const char *isa) {
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
    /* Every CPU with AVX2 and FMA has F16C, for which not every compiler has a test. */
    if (!strcmp(isa, "avx2")) return HAS("avx2") && HAS("fma");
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
