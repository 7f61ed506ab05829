/* Dequantising gives the bits of a cast to f32, one multiplication and a cast from f32. */
#include "support.h"

#include <fenv.h>
#include <float.h>
#include <math.h>

enum {
    LONGEST = 2400
};

static const rt_dtype sources[] = {RT_F8_E4M3, RT_F8_E5M2, RT_F8_E4M3FNUZ, RT_F8_E5M2FNUZ};
static const rt_dtype targets[] = {RT_BF16, RT_F16, RT_F32, RT_F64};
static guarded input, output, scale_room;

static float random_scale(bool ordinary)
{
    static const float special[] = {0,       -0.0f, FLT_TRUE_MIN, FLT_MIN,  RT_SAFE_SCALE,
                                    FLT_MAX, -1,    0x1.1p111f,   0x1p120f, INFINITY};
    if (ordinary)
        return (float)(1 + random_below(1 << 24)) * 0x1p-32f;
    if (random_below(2))
        return special[random_below(RT_COUNT_OF(special))];
    float scale = rt_f32_from_bits((uint32_t)random_bits());
    return isnan(scale) ? 1 : scale;
}

static bool one_at_a_time(rt_dtype from_dtype, const char *from, rt_row_scales scales,
                          rt_dtype to_dtype, char *to, size_t count)
{
    bool overflowed = false;
    for (size_t i = 0; i < count; i++) {
        float value, scale = scales.values[(i + scales.skipped) / scales.block];
        rt_cast_with(&rt_isa_scalar, from_dtype, from + i, RT_F32, &value, 1);
        float product = (float)((double)value * scale); /* Exact until it is narrowed. */
        overflowed |= isinf(product) && !isinf(value) && !isinf(scale);
        overflowed |=
            rt_isa_scalar.from_f32(to_dtype, &product, to + i * rt_dtype_size(to_dtype), 1);
    }
    return overflowed;
}

static void check_row(const rt_isa *isa, rt_dtype from_dtype, rt_dtype to_dtype, int round)
{
    static const size_t blocks[] = {1, 7, 16, 128, 1500, INT64_MAX};
    static char wanted[LONGEST * sizeof(double)];
    size_t count = (size_t)random_below(round % 4 ? 70 : LONGEST);
    size_t size = count * rt_dtype_size(to_dtype);
    rt_row_scales scales = {.block = blocks[random_below(RT_COUNT_OF(blocks))]};
    scales.skipped = (size_t)random_below((int64_t)scales.block);
    size_t scale_count = count ? (scales.skipped + count - 1) / scales.block + 1 : 0;

    /* Each buffer ends at a page that cannot be touched. */
    float *values = (float *)(void *)scale_room.end - scale_count;
    char *from = input.end - count, *to = output.end - size;
    for (size_t i = 0; i < scale_count; i++)
        values[i] = random_scale(round % 3 == 0);
    scales.values = values;
    fill_randomly(from, count);

    bool overflows = one_at_a_time(from_dtype, from, scales, to_dtype, wanted, count);
    set_float_mode(round % 2 ? FE_UPWARD : FE_TONEAREST, round % 2);
    bool overflowed = rt_dequantise_with(isa, from_dtype, from, scales, to_dtype, to, count);
    set_float_mode(FE_TONEAREST, false);
    CHECK(memcmp(to, wanted, size) == 0 && overflowed == overflows,
          "%s: %zu of %s to %s in blocks of %zu", isa->name, count, rt_dtype_name(from_dtype),
          rt_dtype_name(to_dtype), scales.block);
}

static void check_isa(const rt_isa *isa)
{
    for (size_t s = 0; s < RT_COUNT_OF(sources); s++) {
        for (size_t t = 0; t < RT_COUNT_OF(targets); t++) {
            for (int round = 0; round < 240; round++)
                check_row(isa, sources[s], targets[t], round);
        }
    }
}

int main(void)
{
    input = guarded_new(LONGEST);
    output = guarded_new(LONGEST * sizeof(double));
    scale_room = guarded_new(LONGEST * sizeof(float));
    for_each_isa(check_isa);
    return 0;
}
