/* Checked arithmetic, and little-endian fields. Numbers from files go through these. */
#ifndef RT_BASE_NUMBERS_H
#define RT_BASE_NUMBERS_H

#include <stdbool.h>
#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_POINTER__ != 8
#error "retensor needs a 64-bit little-endian machine"
#endif

#define RT_KIB ((uint64_t)1 << 10)
#define RT_MIB ((uint64_t)1 << 20)

/* 2^64 over the golden ratio. Multiplying by it spreads any bits into the top ones. */
#define RT_GOLDEN_RATIO UINT64_C(0x9e3779b97f4a7c15)

/* True if the exact result does not fit in `*out`. */
#define rt_add_overflows(a, b, out) __builtin_add_overflow(a, b, out)
#define rt_mul_overflows(a, b, out) __builtin_mul_overflow(a, b, out)

/* These evaluate their arguments twice. */
#define RT_MIN(a, b) ((a) < (b) ? (a) : (b))
#define RT_MAX(a, b) ((a) > (b) ? (a) : (b))
#define RT_ORDER(a, b) (((a) > (b)) - ((a) < (b)))

/* For a >= 0 and b > 0. */
static inline int64_t rt_ceil_div(int64_t a, int64_t b)
{
    return a / b + (a % b != 0);
}

static inline uint64_t rt_round_up(uint64_t value, uint64_t multiple)
{
    return (value + multiple - 1) / multiple * multiple;
}

static inline uint64_t rt_load_le(const void *bytes, int width)
{
    uint64_t value = 0;
    for (int i = 0; i < width; i++)
        value |= (uint64_t)((const unsigned char *)bytes)[i] << (8 * i);
    return value;
}

static inline void rt_store_le(void *bytes, int width, uint64_t value)
{
    for (int i = 0; i < width; i++)
        ((unsigned char *)bytes)[i] = (unsigned char)(value >> (8 * i));
}

#endif
