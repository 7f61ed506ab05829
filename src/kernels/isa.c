#include "kernels/isa.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

const rt_isa *const rt_isas[] = {
#if defined(__x86_64__)
    &rt_isa_avx2,
#elif defined(__aarch64__)
    &rt_isa_neon,
#endif
    &rt_isa_scalar,
    NULL,
};

#if defined(__x86_64__)
#include <cpuid.h>

bool rt_cpu_has_avx2(void)
{
    unsigned eax, ebx, ecx, edx;
    const unsigned needed = bit_OSXSAVE | bit_AVX | bit_F16C;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || (ecx & needed) != needed)
        return false;

    /* The operating system must save both halves of the wide registers. */
    const unsigned xmm_and_ymm = 0x6;
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    if ((eax & xmm_and_ymm) != xmm_and_ymm)
        return false;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_AVX2);
}
#endif

static const rt_isa *choose(const char *wanted)
{
    const rt_isa *best = NULL;
    for (const rt_isa *const *row = rt_isas; *row; row++) {
        if ((*row)->is_usable && !(*row)->is_usable())
            continue;
        if (!best || (wanted && strcmp(wanted, (*row)->name) == 0))
            best = *row;
    }
    return best;
}

const rt_isa *rt_isa_chosen(void)
{
    /* Threads that race here store the same pointer, to constant data. */
    static const rt_isa *_Atomic chosen;
    const rt_isa *isa = atomic_load_explicit(&chosen, memory_order_relaxed);
    if (!isa) {
        isa = choose(getenv("RETENSOR_ISA"));
        atomic_store_explicit(&chosen, isa, memory_order_relaxed);
    }
    return isa;
}

const char *rt_isa_name(void)
{
    return rt_isa_chosen()->name;
}
