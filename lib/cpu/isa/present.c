/* Which instruction sets this processor has. */
#include "cpu/isa/isa.h"

#if defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static bool has_feature(const char *name) {
    int32_t value = 0;
    return sysctlbyname(name, &value, &(size_t){sizeof value}, NULL, 0) == 0 && value;
}

#define HAS_DOT_PRODUCT has_feature("hw.optional.arm.FEAT_DotProd")
#define HAS_BF16 has_feature("hw.optional.arm.FEAT_BF16")
#elif defined(__aarch64__)
#include <sys/auxv.h>

#define HAS_DOT_PRODUCT (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#define HAS_BF16 (getauxval(AT_HWCAP2) >> 14 & 1) /* HWCAP2_BF16, which older headers lack */
#endif

const ag__isa *ag__isa_at(size_t index) {
    const ag__isa *present[4] = {0};
    size_t         count      = 0;
#if defined(__x86_64__)
    bool avx2   = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl");
    if (avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni"))
        present[count++] = &ag__isa_avx512bf16;
    if (avx512) present[count++] = &ag__isa_avx512;
    if (avx2) present[count++] = &ag__isa_avx2;
#elif defined(__aarch64__)
    if (HAS_DOT_PRODUCT && HAS_BF16) present[count++] = &ag__isa_neonbf16;
    if (HAS_DOT_PRODUCT) present[count++] = &ag__isa_neondot;
    present[count++] = &ag__isa_neon;
#endif
    present[count++] = &ag__isa_portable;
    return index < count ? present[index] : NULL;
}
