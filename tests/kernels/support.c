#include "support.h"

#include "base/numbers.h"

#include <fenv.h>
#include <float.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

void fail(const char *file, int line, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s:%d: ", file, line);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(EXIT_FAILURE);
}

uint64_t random_bits(void)
{
    static uint64_t state = 0x9E3779B97F4A7C15;
    state ^= state << 13;
    state ^= state >> 7;
    state ^= state << 17;
    return state;
}

int64_t random_below(int64_t limit)
{
    return (int64_t)(random_bits() >> 8) % limit;
}

void fill_randomly(void *bytes, size_t size)
{
    for (size_t i = 0; i < size / 8; i++)
        rt_set_bits_at(bytes, i, 8, random_bits());
    for (size_t i = size / 8 * 8; i < size; i++)
        rt_set_bits_at(bytes, i, 1, random_bits());
}

guarded guarded_new(size_t size)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE), usable = rt_round_up(size, page);
    char *base = mmap(NULL, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(base != MAP_FAILED && mprotect(base + page, usable, PROT_READ | PROT_WRITE) == 0,
          "cannot map %zu bytes", size);
    return (guarded){base + page, base + page + usable};
}

void set_float_mode(int rounding, bool flush)
{
    CHECK(fesetenv(FE_DFL_ENV) == 0 && fesetround(rounding) == 0, "cannot set the rounding mode");
#if defined(__x86_64__)
    const unsigned flush_results_and_inputs = 0x8040;
    if (flush)
        _mm_setcsr(_mm_getcsr() | flush_results_and_inputs);
#elif defined(__aarch64__)
    const uint64_t flush_default_nan_and_other_half = (uint64_t)7 << 24;
    uint64_t control;
    __asm__ volatile("mrs %0, fpcr" : "=r"(control));
    /* fesetenv() leaves the last two of those as they are. */
    control = flush ? control | flush_default_nan_and_other_half
                    : control & ~flush_default_nan_and_other_half;
    __asm__ volatile("msr fpcr, %0" : : "r"(control));
#endif
}

bool flushes_subnormals(void)
{
    volatile float least_normal = FLT_MIN;
    return rt_f32_bits(least_normal / 2) == 0;
}

void for_each_isa(void (*test)(const rt_isa *isa))
{
    for (const rt_isa *const *row = rt_isas; *row; row++) {
        if ((*row)->is_usable && !(*row)->is_usable())
            continue;
        test(*row);
        printf("passed on %s\n", (*row)->name);
    }
}
