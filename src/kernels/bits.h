/* Unaligned elements, and the bit patterns that the casts of every instruction set share. */
#ifndef RT_KERNELS_BITS_H
#define RT_KERNELS_BITS_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* For code that is written once and compiled for each constant that its callers pass. */
#ifdef __CUDACC__
#define RT_SPECIALISED static __host__ __device__ __forceinline__
#else
#define RT_SPECIALISED static inline __attribute__((always_inline))
#endif

enum {
    RT_F32_MANTISSA_BITS = 23,
    RT_F32_BIAS = 127,
    RT_F32_MAGNITUDE = 0x7FFFFFFF,
    RT_F32_INFINITY = 0x7F800000,
    RT_F32_QUIET = 0x00400000,

    /* The least f32 magnitudes that round beyond each type's largest value. */
    RT_BF16_OVERFLOW = 0x7F7F8000,
    RT_F16_OVERFLOW = 0x477FF000,  /* 65520 */
    RT_E5M2_OVERFLOW = 0x47700000, /* 61440 */
    RT_E4M3_OVERFLOW = 0x43E80001, /* Just above 464, which is a tie and goes down to 448. */

    RT_E4M3_LARGEST = 0x7E,
    RT_E5M2_INFINITY = 0x7C,
    RT_FP8_NAN = 0x7F
};

/* The least f64 that rounds to an infinite f32. */
#define RT_F32_OVERFLOW 0x1.FFFFFFp127

/* The address may lie beyond the buffer, where C allows no pointer but a prefetch is harmless. */
static inline void rt_prefetch_ahead(const void *address, uintptr_t bytes)
{
    __builtin_prefetch((const void *)((uintptr_t)address + bytes)); /* NOLINT(*-int-to-ptr) */
}

/* The element at `index` of an array whose elements have `size` bytes, at most 8. */
RT_SPECIALISED uint64_t rt_bits_at(const void *array, size_t index, size_t size)
{
    uint64_t bits = 0;
    memcpy(&bits, (const char *)array + index * size, size);
    return bits;
}

RT_SPECIALISED void rt_set_bits_at(void *array, size_t index, size_t size, uint64_t bits)
{
    memcpy((char *)array + index * size, &bits, size);
}

RT_SPECIALISED float rt_f32_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

RT_SPECIALISED uint32_t rt_f32_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* The f32 bits of 2 to the power of `exponent`. */
RT_SPECIALISED uint32_t rt_f32_power_of_two(int exponent)
{
    return (uint32_t)(RT_F32_BIAS + exponent) << RT_F32_MANTISSA_BITS;
}

#endif
