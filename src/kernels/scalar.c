/* The reference casts between f32 and every other floating-point type.
 *
 * A NaN keeps its sign. Between f64, f32, f16 and bf16 it also keeps its leading payload bits and
 * is made quiet, as processors do, except that bf16 widens by a plain shift. Each 8-bit type is
 * written with one NaN pattern. */
#include "kernels/bits.h"
#include "kernels/isa.h"

#include <assert.h>
#include <math.h>

/* A binary format with subnormals. Its codes are given without the sign. */
typedef struct format {
    size_t size;
    int mantissa_bits;
    int bias;
    uint32_t largest;   /* The codes above are infinity, if it has one, and NaNs. */
    uint32_t too_large; /* For infinity and overflow. */
    uint32_t nan;
    bool unsigned_zero; /* The code of negative zero is then the only NaN. */
} format;

static const format f16 = {2, 10, 15, .largest = 0x7BFF, .too_large = 0x7C00, .nan = 0x7E00};
static const format e5m2 = {1, 2, 15, .largest = 0x7B, .too_large = 0x7C, .nan = RT_FP8_NAN};
static const format e4m3 = {1, 3, 7, .largest = 0x7E, .too_large = 0x7E, .nan = RT_FP8_NAN};
static const format e5m2fnuz = {1, 2, 16, 0x7F, 0x80, 0x80, .unsigned_zero = true};
static const format e4m3fnuz = {1, 3, 8, 0x7F, 0x80, 0x80, .unsigned_zero = true};

/* Drops the low `dropped` bits, to nearest and ties to even. */
static inline uint32_t round_off(uint32_t bits, int dropped)
{
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

RT_SPECIALISED uint32_t widen_one(format f, uint32_t code)
{
    uint32_t sign_bit = 1u << (8 * f.size - 1);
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
RT_SPECIALISED uint32_t nearest_code(format f, uint32_t magnitude)
{
    int dropped = RT_F32_MANTISSA_BITS - f.mantissa_bits;
    if (magnitude >= rt_f32_power_of_two(1 - f.bias))
        return round_off(magnitude - rt_f32_power_of_two(-f.bias), dropped);

    /* The last place of this number is the least subnormal, so adding it does the rounding. */
    uint32_t anchor = rt_f32_power_of_two(1 - f.bias + dropped);
    return rt_f32_bits(rt_f32_from_bits(magnitude) + rt_f32_from_bits(anchor)) - anchor;
}

RT_SPECIALISED uint32_t narrow_one(format f, uint32_t bits, bool *overflowed)
{
    uint32_t sign = bits >> 31 << (8 * f.size - 1);
    uint32_t magnitude = bits & RT_F32_MAGNITUDE;
    if (magnitude > RT_F32_INFINITY) {
        uint32_t payload =
            (magnitude - RT_F32_INFINITY) >> (RT_F32_MANTISSA_BITS - f.mantissa_bits);
        return f.unsigned_zero ? f.nan : sign | f.nan | payload;
    }
    uint32_t code = nearest_code(f, magnitude);
    if (code > f.largest) {
        *overflowed |= magnitude != RT_F32_INFINITY;
        return sign | f.too_large;
    }
    return f.unsigned_zero && code == 0 ? 0 : sign | code;
}

RT_SPECIALISED bool widen(format f, const void *from, void *to, size_t count)
{
    for (size_t i = 0; i < count; i++)
        rt_set_bits_at(to, i, 4, widen_one(f, (uint32_t)rt_bits_at(from, i, f.size)));
    return false;
}

RT_SPECIALISED bool narrow(format f, const void *from, void *to, size_t count)
{
    bool overflowed = false;
    for (size_t i = 0; i < count; i++)
        rt_set_bits_at(to, i, f.size, narrow_one(f, (uint32_t)rt_bits_at(from, i, 4), &overflowed));
    return overflowed;
}

static bool bf16_to_f32(const void *from, void *to, size_t count)
{
    for (size_t i = 0; i < count; i++)
        rt_set_bits_at(to, i, 4, rt_bits_at(from, i, 2) << 16);
    return false;
}

static bool f32_to_bf16(const void *from, void *to, size_t count)
{
    bool overflowed = false;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = (uint32_t)rt_bits_at(from, i, 4);
        uint32_t magnitude = bits & RT_F32_MAGNITUDE;
        bool is_nan = magnitude > RT_F32_INFINITY;
        overflowed |= magnitude >= RT_BF16_OVERFLOW && magnitude < RT_F32_INFINITY;
        rt_set_bits_at(to, i, 2, is_nan ? (bits | RT_F32_QUIET) >> 16 : round_off(bits, 16));
    }
    return overflowed;
}

/* e8m0 is an f32's exponent alone: no sign, no zero and no infinity. */
enum {
    E8M0_LEAST = 0x00400000, /* Code 0, which is subnormal as an f32. */
    E8M0_NAN = 0xFF
};

static bool e8m0_to_f32(const void *from, void *to, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t code = rt_bits_at(from, i, 1);
        uint64_t bits = code == 0 ? E8M0_LEAST : code << RT_F32_MANTISSA_BITS;
        rt_set_bits_at(to, i, 4, code == E8M0_NAN ? bits | RT_F32_QUIET : bits);
    }
    return false;
}

/* As in PyTorch, ties go up and the sign is dropped. A negative number is out of range. */
static bool f32_to_e8m0(const void *from, void *to, size_t count)
{
    bool overflowed = false;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = (uint32_t)rt_bits_at(from, i, 4);
        uint32_t magnitude = bits & RT_F32_MAGNITUDE;
        uint32_t half = magnitude > E8M0_LEAST ? 1u << (RT_F32_MANTISSA_BITS - 1) : 0;
        uint32_t code = (magnitude + half) >> RT_F32_MANTISSA_BITS;
        if (magnitude < RT_F32_INFINITY)
            overflowed |= code == E8M0_NAN || rt_f32_from_bits(bits) < 0;
        rt_set_bits_at(to, i, 1, code < E8M0_NAN ? code : E8M0_NAN);
    }
    return overflowed;
}

static bool f64_to_f32(const void *from, void *to, size_t count)
{
    bool overflowed = false;
    for (size_t i = 0; i < count; i++) {
        double wide;
        memcpy(&wide, (const char *)from + i * sizeof wide, sizeof wide);
        float value = (float)wide;
        overflowed |= isinf(value) && !isinf(wide);
        rt_set_bits_at(to, i, 4, rt_f32_bits(value));
    }
    return overflowed;
}

static bool f32_to_f64(const void *from, void *to, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        double wide = rt_f32_from_bits((uint32_t)rt_bits_at(from, i, 4));
        memcpy((char *)to + i * sizeof wide, &wide, sizeof wide);
    }
    return false;
}

static bool to_f32(rt_dtype dtype, const void *from, void *to, size_t count)
{
    switch (dtype) {
    case RT_F64:
        return f64_to_f32(from, to, count);
    case RT_BF16:
        return bf16_to_f32(from, to, count);
    case RT_F8_E8M0:
        return e8m0_to_f32(from, to, count);
    case RT_F16:
        return widen(f16, from, to, count);
    case RT_F8_E4M3:
        return widen(e4m3, from, to, count);
    case RT_F8_E5M2:
        return widen(e5m2, from, to, count);
    case RT_F8_E4M3FNUZ:
        return widen(e4m3fnuz, from, to, count);
    case RT_F8_E5M2FNUZ:
        return widen(e5m2fnuz, from, to, count);
    default:
        assert(dtype == RT_F32);
        memcpy(to, from, count * sizeof(float));
        return false;
    }
}

static bool from_f32(rt_dtype dtype, const void *from, void *to, size_t count)
{
    switch (dtype) {
    case RT_F64:
        return f32_to_f64(from, to, count);
    case RT_BF16:
        return f32_to_bf16(from, to, count);
    case RT_F8_E8M0:
        return f32_to_e8m0(from, to, count);
    case RT_F16:
        return narrow(f16, from, to, count);
    case RT_F8_E4M3:
        return narrow(e4m3, from, to, count);
    case RT_F8_E5M2:
        return narrow(e5m2, from, to, count);
    case RT_F8_E4M3FNUZ:
        return narrow(e4m3fnuz, from, to, count);
    case RT_F8_E5M2FNUZ:
        return narrow(e5m2fnuz, from, to, count);
    default:
        assert(dtype == RT_F32);
        memcpy(to, from, count * sizeof(float));
        return false;
    }
}

static bool to_scaled_f32(rt_dtype dtype, const void *from, float scale, void *to, size_t count)
{
    bool overflowed = to_f32(dtype, from, to, count);
    for (size_t i = 0; i < count; i++) {
        float value = rt_f32_from_bits((uint32_t)rt_bits_at(to, i, 4));
        float product = value * scale;
        overflowed |= isinf(product) && isfinite(value) && isfinite(scale);
        rt_set_bits_at(to, i, 4, rt_f32_bits(product));
    }
    return overflowed;
}

const rt_isa rt_isa_scalar = {
    .name = "scalar",
    .to_f32 = to_f32,
    .from_f32 = from_f32,
    .to_scaled_f32 = to_scaled_f32,
};
