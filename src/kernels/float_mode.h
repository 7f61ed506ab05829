/* Runs a stretch of code in IEEE 754's default mode: round to nearest even, keep subnormals, trap
 * nothing. A host program may have set another, as torch.set_flush_denormal() does.
 *
 * Compilers keep loads and stores between the two calls, but not arithmetic on values that are
 * already in registers, so the code in between must take its operands from memory. */
#ifndef RT_KERNELS_FLOAT_MODE_H
#define RT_KERNELS_FLOAT_MODE_H

#include <stdint.h>

#if defined(__x86_64__)

typedef uint32_t rt_float_mode;

enum {
    RT_MXCSR_DEFAULT = 0x1F80,
    RT_MXCSR_STICKY_FLAGS = 0x3F
};

/* Writing the register is slow, so that is skipped when the mode is already right. */
static inline void rt_float_mode_switch(rt_float_mode callers, rt_float_mode wanted)
{
    if ((callers & ~(uint32_t)RT_MXCSR_STICKY_FLAGS) != RT_MXCSR_DEFAULT)
        __asm__ volatile("ldmxcsr %0" : : "m"(wanted) : "memory");
}

static inline rt_float_mode rt_float_mode_enter(void)
{
    rt_float_mode callers;
    __asm__ volatile("stmxcsr %0" : "=m"(callers));
    rt_float_mode_switch(callers, RT_MXCSR_DEFAULT);
    return callers;
}

static inline void rt_float_mode_leave(rt_float_mode callers)
{
    rt_float_mode_switch(callers, callers);
}

#elif defined(__aarch64__)

typedef uint64_t rt_float_mode; /* FPCR, whose default is zero. */

static inline rt_float_mode rt_float_mode_enter(void)
{
    rt_float_mode callers;
    __asm__ volatile("mrs %0, fpcr" : "=r"(callers));
    if (callers != 0)
        __asm__ volatile("msr fpcr, xzr" : : : "memory");
    return callers;
}

static inline void rt_float_mode_leave(rt_float_mode callers)
{
    if (callers != 0)
        __asm__ volatile("msr fpcr, %0" : : "r"(callers) : "memory");
}

#else

#include <fenv.h>

typedef fenv_t rt_float_mode;

static inline rt_float_mode rt_float_mode_enter(void)
{
    rt_float_mode callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    return callers;
}

static inline void rt_float_mode_leave(rt_float_mode callers)
{
    fesetenv(&callers);
}

#endif
#endif
