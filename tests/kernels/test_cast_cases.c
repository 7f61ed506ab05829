/* Casts among integers, booleans, floats and complex numbers, against PyTorch's x86-64 results. */
#include "support.h"

#include <fenv.h>
#include <inttypes.h>
#include <math.h>

enum {
    FITS = false,
    OVERFLOWS = true
};

static void check_bits(rt_dtype from, const void *value, rt_dtype to, int64_t bits, bool overflows)
{
    char result[8];
    bool overflowed = rt_cast(from, value, to, result, 1);
    CHECK(overflowed == overflows && memcmp(result, &bits, rt_dtype_size(to)) == 0,
          "%s to %s should give %" PRId64 " and overflow %d", rt_dtype_name(from),
          rt_dtype_name(to), bits, overflows);
}

static void test_from_floats(void)
{
    static const struct {
        double value;
        int64_t bits;
        rt_dtype to;
        bool overflows;
    } cases[] = {
        {-2.9, 254, RT_U8, OVERFLOWS},
        {-0.9, 0, RT_U8, FITS},
        {255.9, 255, RT_U8, FITS},
        {256, 0, RT_U8, OVERFLOWS},
        {-128.9, -128, RT_I8, FITS},
        {-129, 127, RT_I8, OVERFLOWS},
        {300.7, 44, RT_I8, OVERFLOWS},
        {70000, 4464, RT_I16, OVERFLOWS},
        {3e9, 0, RT_I16, OVERFLOWS},
        {3e9, INT32_MIN, RT_I32, OVERFLOWS},
        {-2147483648.5, INT32_MIN, RT_I32, FITS},
        {3e9, 3000000000, RT_U32, FITS},
        {-0x1p63, INT64_MIN, RT_I64, FITS},
        {0x1p63, INT64_MIN, RT_I64, OVERFLOWS},
        {0x1.8p63, INT64_MIN / 2, RT_U64, FITS},
        {0x1p64, 0, RT_U64, OVERFLOWS},
        {NAN, INT32_MIN, RT_I32, OVERFLOWS},
        {-INFINITY, INT64_MIN, RT_I64, OVERFLOWS},
        {NAN, 1, RT_BOOL, FITS},
        {0x1p-1074, 1, RT_BOOL, FITS},
        {-0.0, 0, RT_BOOL, FITS},
        {-2, 128, RT_F8_E8M0, OVERFLOWS},
        {1 + 0x1p-11 + 0x1p-40, 0x3C00, RT_F16, FITS}, /* Rounded twice, through f32. */
        {1 + 0x1p-8 + 0x1p-40, 0x3F80, RT_BF16, FITS},
        {1.5, 0x3FC00000, RT_C64, FITS},
    };
    for (size_t i = 0; i < RT_COUNT_OF(cases); i++)
        check_bits(RT_F64, &cases[i].value, cases[i].to, cases[i].bits, cases[i].overflows);
}

static void test_from_integers(void)
{
    static const struct {
        rt_dtype from, to;
        int64_t value, bits;
        bool overflows;
    } cases[] = {
        {RT_I8, RT_I64, -1, -1, FITS},
        {RT_U8, RT_I64, 255, 255, FITS},
        {RT_U8, RT_I8, 128, -128, OVERFLOWS},
        {RT_I8, RT_U64, -1, -1, OVERFLOWS},
        {RT_U64, RT_I8, -1, -1, OVERFLOWS},
        {RT_U64, RT_I64, INT64_MAX, INT64_MAX, FITS},
        {RT_I64, RT_I32, INT32_MIN, INT32_MIN, FITS},
        {RT_I64, RT_I32, 1L << 31, INT32_MIN, OVERFLOWS},
        {RT_I32, RT_U16, 65535, 65535, FITS},
        {RT_I16, RT_BOOL, 256, 1, FITS},
        {RT_BOOL, RT_F16, 2, 0x3C00, FITS},
        {RT_I32, RT_F16, 65520, 0x7C00, OVERFLOWS},
        {RT_I32, RT_BF16, (1 << 30) + (1 << 22) + 1, 0x4E80, FITS},      /* Rounded twice. */
        {RT_I64, RT_F32, (1L << 60) + (1L << 36) + 1, 0x5D800001, FITS}, /* Rounded once. */
        {RT_U64, RT_F32, -1, 0x5F800000, FITS},
    };
    for (size_t i = 0; i < RT_COUNT_OF(cases); i++)
        check_bits(cases[i].from, &cases[i].value, cases[i].to, cases[i].bits, cases[i].overflows);
}

static void test_from_complex(void)
{
    check_bits(RT_C64, (float[]){0, 2}, RT_BOOL, 1, FITS);
    check_bits(RT_C64, (float[]){-3.5f, 1e30f}, RT_I8, -3, FITS);
    check_bits(RT_C128, (double[]){1, 1e300}, RT_F16, 0x3C00, FITS);
    check_bits(RT_C128, (double[]){1, 1e300}, RT_C64, 0x7F8000003F800000, OVERFLOWS);
}

/* Powers of two up to 64 are exact in every type but bool. The run spans several blocks. */
static void test_pair(rt_dtype from, rt_dtype to)
{
    enum {
        COUNT = 1100
    };
    static char source[COUNT * 16], target[COUNT * 16];
    double values[COUNT], results[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        values[i] = 1 << random_below(from == RT_BOOL || to == RT_BOOL ? 1 : 7);
    bool overflowed = rt_cast(RT_F64, values, from, source, COUNT);
    overflowed |= rt_cast(from, source, to, target, COUNT);
    overflowed |= rt_cast(to, target, RT_F64, results, COUNT);
    for (size_t i = 0; i < COUNT; i++)
        CHECK(!overflowed && results[i] == values[i], "%s to %s", rt_dtype_name(from),
              rt_dtype_name(to));
}

static void test_all_pairs(void)
{
    for (rt_dtype from = RT_BOOL; from <= RT_F4; from++) {
        for (rt_dtype to = RT_BOOL; to <= RT_F4; to++) {
            if (from != to && !rt_dtype_is_packed(from) && !rt_dtype_is_packed(to))
                test_pair(from, to);
        }
    }
}

int main(void)
{
    test_all_pairs();
    for (int odd_mode = 0; odd_mode < 2; odd_mode++) {
        set_float_mode(odd_mode ? FE_DOWNWARD : FE_TONEAREST, odd_mode);
        test_from_floats();
        test_from_integers();
        test_from_complex();
    }
    return 0;
}
