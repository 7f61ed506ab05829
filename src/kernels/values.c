#include "kernels/values.h"

#include "kernels/bits.h"

#include <math.h>

static const uint64_t top_bit = (uint64_t)1 << 63;

/* Keeps the low `size` bytes, and extends them as an integer of that kind. */
static inline uint64_t extend(uint64_t bits, size_t size, rt_dtype_kind kind)
{
    uint64_t sign = top_bit >> (64 - 8 * size);
    uint64_t low = bits & (sign | (sign - 1));
    return kind == RT_KIND_SIGNED ? (low ^ sign) - sign : low;
}

RT_SPECIALISED void load_integers_of(size_t size, const void *from, rt_values *out)
{
    for (size_t i = 0; i < out->count; i++) {
        uint64_t bits = extend(rt_bits_at(from, i, size), size, out->kind);
        if (out->kind == RT_KIND_BOOL)
            bits = bits != 0;
        out->integer[i] = bits;
        out->real[i] = out->kind == RT_KIND_SIGNED ? (double)(int64_t)bits : (double)bits;
    }
}

static void load_integers(size_t size, const void *from, rt_values *out)
{
    if (size == 1)
        load_integers_of(1, from, out);
    else if (size == 2)
        load_integers_of(2, from, out);
    else if (size == 4)
        load_integers_of(4, from, out);
    else
        load_integers_of(8, from, out);
}

static void load_floats(const rt_isa *isa, rt_dtype dtype, const void *from, rt_values *out)
{
    if (dtype == RT_F64) {
        memcpy(out->real, from, out->count * sizeof(double));
        return;
    }
    float singles[RT_VALUES_MAX];
    isa->to_f32(dtype, from, singles, out->count);
    isa->from_f32(RT_F64, singles, out->real, out->count);
}

static void load_complex(const rt_isa *isa, rt_dtype dtype, const void *from, rt_values *out)
{
    double parts[RT_VALUES_MAX][2];
    if (dtype == RT_C64)
        isa->from_f32(RT_F64, from, parts, 2 * out->count);
    else
        memcpy(parts, from, out->count * sizeof *parts);
    for (size_t i = 0; i < out->count; i++) {
        out->real[i] = parts[i][0];
        out->imaginary[i] = parts[i][1];
    }
}

void rt_values_load(const rt_isa *isa, rt_dtype dtype, const void *from, size_t count,
                    rt_values *out)
{
    out->kind = rt_dtype_traits_of(dtype)->kind;
    out->count = count;
    memset(out->imaginary, 0, count * sizeof(double));
    if (out->kind == RT_KIND_COMPLEX)
        load_complex(isa, dtype, from, out);
    else if (out->kind == RT_KIND_FLOAT)
        load_floats(isa, dtype, from, out);
    else
        load_integers(rt_dtype_size(dtype), from, out);
}

/* x86's truncating conversions give their least integer for whatever they cannot hold. */
static uint64_t truncate_to_32(double value)
{
    return (uint64_t)(fabs(value) < 0x1p31 ? (int32_t)value : INT32_MIN);
}

static uint64_t truncate_to_64(double value)
{
    return fabs(value) < 0x1p63 ? (uint64_t)(int64_t)value : top_bit;
}

/* C leaves most of these undefined. The low bytes of the result are those of PyTorch's x86 code. */
static uint64_t truncate_for(rt_dtype dtype, double value)
{
    if (dtype == RT_U64 && value >= 0x1p63)
        return truncate_to_64(value - 0x1p63) ^ top_bit;
    if (dtype == RT_I8 || dtype == RT_I16 || dtype == RT_U16 || dtype == RT_I32)
        return truncate_to_32(value);
    return truncate_to_64(value);
}

RT_SPECIALISED bool store_integers_of(size_t size, const rt_values *values, rt_dtype dtype,
                                      void *to)
{
    rt_dtype_kind kind = rt_dtype_traits_of(dtype)->kind;
    bool is_signed = kind == RT_KIND_SIGNED;
    bool top_bit_changes_meaning = is_signed != (values->kind == RT_KIND_SIGNED);
    double end = ldexp(1, 8 * (int)size - is_signed);
    double least = is_signed ? -end : 0;
    bool overflowed = false;
    for (size_t i = 0; i < values->count; i++) {
        uint64_t bits;
        if (rt_values_are_integers(values)) {
            bits = values->integer[i];
            overflowed |= extend(bits, size, kind) != bits;
            overflowed |= top_bit_changes_meaning && bits >= top_bit;
        } else {
            double value = values->real[i];
            bits = truncate_for(dtype, value);
            overflowed |= !(value - least > -1 && value < end);
        }
        rt_set_bits_at(to, i, size, bits);
    }
    return overflowed;
}

static bool store_integers(const rt_values *values, rt_dtype dtype, void *to)
{
    switch (rt_dtype_size(dtype)) {
    case 1:
        return store_integers_of(1, values, dtype, to);
    case 2:
        return store_integers_of(2, values, dtype, to);
    case 4:
        return store_integers_of(4, values, dtype, to);
    default:
        return store_integers_of(8, values, dtype, to);
    }
}

static bool store_booleans(const rt_values *values, void *to)
{
    for (size_t i = 0; i < values->count; i++)
        rt_set_bits_at(to, i, 1, values->real[i] != 0 || values->imaginary[i] != 0);
    return false;
}

/* An integer is rounded once, not by way of its double. */
static bool round_to_f32(const rt_isa *isa, const rt_values *values, float *singles)
{
    if (!rt_values_are_integers(values))
        return isa->to_f32(RT_F64, values->real, singles, values->count);
    for (size_t i = 0; i < values->count; i++) {
        uint64_t bits = values->integer[i];
        singles[i] = values->kind == RT_KIND_SIGNED ? (float)(int64_t)bits : (float)bits;
    }
    return false;
}

static bool store_floats(const rt_isa *isa, const rt_values *values, rt_dtype dtype, void *to)
{
    if (dtype == RT_F64) {
        memcpy(to, values->real, values->count * sizeof(double));
        return false;
    }
    float singles[RT_VALUES_MAX];
    bool overflowed = round_to_f32(isa, values, singles);
    return isa->from_f32(dtype, singles, to, values->count) || overflowed;
}

RT_SPECIALISED void interleave(size_t size, const void *real, const void *imaginary, size_t count,
                               void *to)
{
    for (size_t i = 0; i < count; i++) {
        rt_set_bits_at(to, 2 * i, size, rt_bits_at(real, i, size));
        rt_set_bits_at(to, 2 * i + 1, size, rt_bits_at(imaginary, i, size));
    }
}

static bool store_complex(const rt_isa *isa, const rt_values *values, rt_dtype dtype, void *to)
{
    if (dtype == RT_C128) {
        interleave(sizeof(double), values->real, values->imaginary, values->count, to);
        return false;
    }
    float real[RT_VALUES_MAX], imaginary[RT_VALUES_MAX];
    bool overflowed = round_to_f32(isa, values, real);
    overflowed |= isa->to_f32(RT_F64, values->imaginary, imaginary, values->count);
    interleave(sizeof(float), real, imaginary, values->count, to);
    return overflowed;
}

bool rt_values_store(const rt_isa *isa, const rt_values *values, rt_dtype dtype, void *to)
{
    switch (rt_dtype_traits_of(dtype)->kind) {
    case RT_KIND_BOOL:
        return store_booleans(values, to);
    case RT_KIND_FLOAT:
        return store_floats(isa, values, dtype, to);
    case RT_KIND_COMPLEX:
        return store_complex(isa, values, dtype, to);
    default:
        return store_integers(values, dtype, to);
    }
}
