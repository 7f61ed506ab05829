/* A block of elements of any dtype, held without loss. Comparisons go through it, and so do casts
 * to and from types that are not floating-point. Both functions need the mode of
 * rt_float_mode_enter(). */
#ifndef RT_KERNELS_VALUES_H
#define RT_KERNELS_VALUES_H

#include "kernels/isa.h"

enum {
    RT_VALUES_MAX = 256
};

typedef struct rt_values {
    rt_dtype_kind kind;
    size_t count;
    uint64_t integer[RT_VALUES_MAX]; /* Sign-extended. Only if rt_values_are_integers(). */
    double real[RT_VALUES_MAX];      /* Rounded, for a large integer. */
    double imaginary[RT_VALUES_MAX]; /* Zero unless complex. */
} rt_values;

/* Booleans are, as 0 and 1. */
static inline bool rt_values_are_integers(const rt_values *values)
{
    return values->kind != RT_KIND_FLOAT && values->kind != RT_KIND_COMPLEX;
}

/* `count` is at most RT_VALUES_MAX. */
void rt_values_load(const rt_isa *isa, rt_dtype dtype, const void *from, size_t count,
                    rt_values *out);

/* Writes what PyTorch's cast gives on x86-64. Returns whether any value was out of range. */
bool rt_values_store(const rt_isa *isa, const rt_values *values, rt_dtype dtype, void *to);

#endif
