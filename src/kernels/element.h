/* The reference casts of one element between f32 and every other floating-point type. The scalar
 * kernels and the CUDA kernel are loops over these, so this is both C and CUDA C++.
 *
 * A NaN keeps its sign. Between f64, f32, f16 and bf16 it also keeps its leading payload bits and
 * is made quiet, as processors do, except that bf16 widens by a plain shift. Each 8-bit type is
 * written with one NaN pattern. No NaN goes through arithmetic, where GPUs drop its payload. */
#ifndef RT_KERNELS_ELEMENT_H
#define RT_KERNELS_ELEMENT_H

#include "kernels/bits.h"
#include "retensor/dtype.h"

#include <stdbool.h>

/* A binary format with subnormals. Its codes are given without the sign. */
typedef struct rt_small_float {
    int bits;
    int mantissa_bits;
    int bias;
    uint32_t largest;   /* The codes above are infinity, if it has one, and NaNs. */
    uint32_t too_large; /* For infinity and overflow. */
    uint32_t nan;
    bool unsigned_zero; /* The code of negative zero is then the only NaN. */
} rt_small_float;

RT_SPECIALISED rt_small_float rt_small_float_of(rt_dtype dtype)
{
    const rt_small_float f16 = {16, 10, 15, 0x7BFF, 0x7C00, 0x7E00, false};
    const rt_small_float e5m2 = {8, 2, 15, 0x7B, RT_E5M2_INFINITY, RT_FP8_NAN, false};
    const rt_small_float e4m3 = {8, 3, 7, RT_E4M3_LARGEST, RT_E4M3_LARGEST, RT_FP8_NAN, false};
    const rt_small_float e5m2fnuz = {8, 2, 16, 0x7F, 0x80, 0x80, true};
    const rt_small_float e4m3fnuz = {8, 3, 8, 0x7F, 0x80, 0x80, true};
    switch (dtype) {
    case RT_F8_E5M2:
        return e5m2;
    case RT_F8_E4M3:
        return e4m3;
    case RT_F8_E5M2FNUZ:
        return e5m2fnuz;
    case RT_F8_E4M3FNUZ:
        return e4m3fnuz;
    default:
        return f16;
    }
}

/* Drops the low `dropped` bits, to nearest and ties to even. */
RT_SPECIALISED uint32_t rt_round_off(uint32_t bits, int dropped)
{
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

RT_SPECIALISED uint32_t rt_small_to_f32(rt_small_float f, uint32_t code)
{
    uint32_t sign_bit = 1u << (f.bits - 1);
    uint32_t sign = code & sign_bit ? 1u << 31 : 0;
    uint32_t magnitude = code & ~sign_bit;
    uint32_t aligned = magnitude << (RT_F32_MANTISSA_BITS - f.mantissa_bits);
    if (f.unsigned_zero && code == f.nan)
        return RT_F32_INFINITY | RT_F32_QUIET;
    if (magnitude > f.largest)
        return sign | RT_F32_INFINITY | (magnitude == f.too_large ? 0 : RT_F32_QUIET | aligned);
    if (magnitude >> f.mantissa_bits)
        return sign | (aligned + rt_f32_power_of_two(-f.bias));
    float least = rt_f32_from_bits(rt_f32_power_of_two(1 - f.bias - f.mantissa_bits));
    return sign | rt_f32_bits((float)magnitude * least);
}

/* The code of the nearest value, as if the format's exponent had no upper limit. */
RT_SPECIALISED uint32_t rt_nearest_code(rt_small_float f, uint32_t magnitude)
{
    int dropped = RT_F32_MANTISSA_BITS - f.mantissa_bits;
    if (magnitude >= rt_f32_power_of_two(1 - f.bias))
        return rt_round_off(magnitude - rt_f32_power_of_two(-f.bias), dropped);

    /* The last place of this number is the least subnormal, so adding it does the rounding. */
    uint32_t anchor = rt_f32_power_of_two(1 - f.bias + dropped);
    return rt_f32_bits(rt_f32_from_bits(magnitude) + rt_f32_from_bits(anchor)) - anchor;
}

RT_SPECIALISED uint32_t rt_f32_to_small(rt_small_float f, uint32_t bits, bool *overflowed)
{
    uint32_t sign = bits >> 31 << (f.bits - 1);
    uint32_t magnitude = bits & RT_F32_MAGNITUDE;
    if (magnitude > RT_F32_INFINITY) {
        uint32_t payload =
            (magnitude - RT_F32_INFINITY) >> (RT_F32_MANTISSA_BITS - f.mantissa_bits);
        return f.unsigned_zero ? f.nan : sign | f.nan | payload;
    }
    uint32_t code = rt_nearest_code(f, magnitude);
    if (code > f.largest) {
        *overflowed |= magnitude != RT_F32_INFINITY;
        return sign | f.too_large;
    }
    return f.unsigned_zero && code == 0 ? 0 : sign | code;
}

RT_SPECIALISED uint32_t rt_f32_to_bf16(uint32_t bits, bool *overflowed)
{
    uint32_t magnitude = bits & RT_F32_MAGNITUDE;
    *overflowed |= magnitude >= RT_BF16_OVERFLOW && magnitude < RT_F32_INFINITY;
    return magnitude > RT_F32_INFINITY ? (bits | RT_F32_QUIET) >> 16 : rt_round_off(bits, 16);
}

/* e8m0 is an f32's exponent alone: no sign, no zero and no infinity. */
enum {
    RT_E8M0_LEAST = 0x00400000, /* Code 0, which is subnormal as an f32. */
    RT_E8M0_NAN = 0xFF
};

RT_SPECIALISED uint32_t rt_e8m0_to_f32(uint32_t code)
{
    uint32_t bits = code == 0 ? (uint32_t)RT_E8M0_LEAST : code << RT_F32_MANTISSA_BITS;
    return code == RT_E8M0_NAN ? bits | RT_F32_QUIET : bits;
}

/* As in PyTorch, ties go up and the sign is dropped. A negative number is out of range. */
RT_SPECIALISED uint32_t rt_f32_to_e8m0(uint32_t bits, bool *overflowed)
{
    uint32_t magnitude = bits & RT_F32_MAGNITUDE;
    uint32_t half = magnitude > RT_E8M0_LEAST ? 1u << (RT_F32_MANTISSA_BITS - 1) : 0;
    uint32_t code = (magnitude + half) >> RT_F32_MANTISSA_BITS;
    if (magnitude < RT_F32_INFINITY)
        *overflowed |= code == RT_E8M0_NAN || (magnitude && magnitude != bits);
    return code < RT_E8M0_NAN ? code : (uint32_t)RT_E8M0_NAN;
}

#define RT_F64_INFINITY UINT64_C(0x7FF0000000000000)

enum {
    RT_F64_EXTRA_BITS = 52 - RT_F32_MANTISSA_BITS
};

RT_SPECIALISED uint32_t rt_f64_to_f32(uint64_t bits, bool *overflowed)
{
    uint64_t magnitude = bits & INT64_MAX;
    if (magnitude > RT_F64_INFINITY)
        return (uint32_t)(bits >> 63 << 31 | (magnitude - RT_F64_INFINITY) >> RT_F64_EXTRA_BITS) |
               RT_F32_INFINITY | RT_F32_QUIET;
    double wide;
    memcpy(&wide, &bits, sizeof wide);
    uint32_t narrow = rt_f32_bits((float)wide);
    *overflowed |= (narrow & RT_F32_MAGNITUDE) == RT_F32_INFINITY && magnitude != RT_F64_INFINITY;
    return narrow;
}

RT_SPECIALISED uint64_t rt_f32_to_f64(uint32_t bits)
{
    uint64_t magnitude = bits & RT_F32_MAGNITUDE, wide_bits;
    if (magnitude > RT_F32_INFINITY)
        return (uint64_t)(bits >> 31) << 63 | RT_F64_INFINITY |
               (magnitude | RT_F32_QUIET) << RT_F64_EXTRA_BITS;
    double wide = rt_f32_from_bits(bits);
    memcpy(&wide_bits, &wide, sizeof wide_bits);
    return wide_bits;
}

/* These two take any floating-point dtype of whole bytes, and only ever set `*overflowed`. */

RT_SPECIALISED uint32_t rt_element_to_f32(rt_dtype dtype, uint64_t bits, bool *overflowed)
{
    switch (dtype) {
    case RT_F64:
        return rt_f64_to_f32(bits, overflowed);
    case RT_F32:
        return (uint32_t)bits;
    case RT_BF16:
        return (uint32_t)bits << 16;
    case RT_F8_E8M0:
        return rt_e8m0_to_f32((uint32_t)bits);
    default:
        return rt_small_to_f32(rt_small_float_of(dtype), (uint32_t)bits);
    }
}

RT_SPECIALISED uint64_t rt_element_from_f32(rt_dtype dtype, uint32_t bits, bool *overflowed)
{
    switch (dtype) {
    case RT_F64:
        return rt_f32_to_f64(bits);
    case RT_F32:
        return bits;
    case RT_BF16:
        return rt_f32_to_bf16(bits, overflowed);
    case RT_F8_E8M0:
        return rt_f32_to_e8m0(bits, overflowed);
    default:
        return rt_f32_to_small(rt_small_float_of(dtype), bits, overflowed);
    }
}

#endif
