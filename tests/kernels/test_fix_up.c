#include "support.h"

#include <math.h>

static void check(rt_dtype dtype, unsigned fixups, size_t count, void *stored, const void *values)
{
    rt_fix_up(dtype, fixups, stored, count);
    CHECK(memcmp(stored, values, count * rt_dtype_size(dtype)) == 0, "%s with fix-ups %u",
          rt_dtype_name(dtype), fixups);
}

static void test_byteswap(void)
{
    const unsigned swap = RT_FIXUP_BYTESWAP;
    check(RT_U8, swap, 2, (char[]){"ab"}, "ab");
    check(RT_BF16, swap, 2, (char[]){"abcd"}, "badc");
    check(RT_I32, swap, 2, (char[]){"abcdefgh"}, "dcbahgfe");
    check(RT_F64, swap, 1, (char[]){"abcdefgh"}, "hgfedcba");
    check(RT_C64, swap, 1, (char[]){"abcdefgh"}, "dcbahgfe");
    check(RT_C128, swap, 1, (char[]){"abcdefghijklmnop"}, "hgfedcbaponmlkji");
    check(RT_I16, swap | RT_FIXUP_NEGATE, 1, (uint8_t[]){1, 2}, (int16_t[]){-0x102});
}

static void test_signs(void)
{
    const unsigned negate = RT_FIXUP_NEGATE, conjugate = RT_FIXUP_CONJUGATE;
    check(RT_U8, negate, 2, (uint8_t[]){0, 3}, (uint8_t[]){0, 253});
    check(RT_I64, negate, 2, (int64_t[]){5, INT64_MIN}, (int64_t[]){-5, INT64_MIN});
    check(RT_F32, negate, 2, (float[]){0, -2}, (float[]){-0.0f, 2});
    check(RT_F32, conjugate, 2, (float[]){1, 2}, (float[]){1, 2});
    check(RT_C64, conjugate, 2, (float[]){1, 2, 3, -4}, (float[]){1, -2, 3, 4});
    check(RT_C128, negate, 1, (double[]){1, 2}, (double[]){-1, -2});
    check(RT_C128, negate | conjugate, 1, (double[]){1, 2}, (double[]){-1, 2});
}

/* Negating a code must be what negating its value and casting back gives. */
static void test_negating_bytes(rt_dtype dtype, int codes)
{
    for (int code = 0; code < codes; code++) {
        uint8_t stored = (uint8_t)code, expected;
        float value;
        rt_cast(dtype, &stored, RT_F32, &value, 1);
        rt_cast(RT_F32, &(float){-value}, dtype, &expected, 1);
        if (!isnan(value) || dtype != RT_F8_E5M2) /* A cast picks one of its several NaNs. */
            check(dtype, RT_FIXUP_NEGATE, 1, &stored, &expected);
    }
}

int main(void)
{
    test_byteswap();
    test_signs();
    test_negating_bytes(RT_BOOL, 2);
    for (rt_dtype dtype = RT_F8_E4M3; dtype <= RT_F8_E8M0; dtype++)
        test_negating_bytes(dtype, 256);
    return 0;
}
