#include "support.h"

#include <fenv.h>
#include <inttypes.h>
#include <math.h>

static bool same(double a, double b)
{
    return isnan(a) ? isnan(b) : a == b;
}

static void expect(const char *what, rt_comparison actual, rt_comparison expected)
{
    CHECK(actual.unequal == expected.unequal && actual.outside == expected.outside &&
              same(actual.max_abs_error, expected.max_abs_error) &&
              same(actual.max_rel_error, expected.max_rel_error),
          "%s: %" PRIu64 " unequal, %" PRIu64 " outside, errors %a and %a", what, actual.unequal,
          actual.outside, actual.max_abs_error, actual.max_rel_error);
}

static rt_comparison exactly(rt_dtype a_dtype, const void *a, rt_dtype b_dtype, const void *b)
{
    rt_comparison total = {0};
    rt_compare(a_dtype, a, b_dtype, b, 1, 0, 0, &total);
    return total;
}

static void test_doubles(void)
{
    static const struct {
        const char *what;
        double a, b, atol, rtol;
        rt_comparison expected;
    } cases[] = {
        {"equal", 2, 2, 0, 0, {0}},
        {"signed zeros", 0.0, -0.0, 0, 0, {1}},
        {"at the limit", 7, 4, 1, 0.5, {1, 0, 3, 0.75}},
        {"rtol scales with b", 8, 4, 1, 0.5, {1, 1, 4, 1}},
        {"against zero", 1, 0, 2, 0, {1, 0, 1, INFINITY}},
        {"subnormals", 0x1p-1073, 0x1p-1074, 0, 0, {1, 1, 0x1p-1074, 1}},
        {"two NaNs", NAN, -NAN, 0, 0, {1}},
        {"one NaN", 1, NAN, INFINITY, 1, {1, 1, NAN, NAN}},
        {"one infinity", 1, INFINITY, 0, 1, {1, 1, INFINITY, INFINITY}},
        {"opposite infinities", -INFINITY, INFINITY, 0, 1, {1, 1, INFINITY, INFINITY}},
    };
    for (size_t i = 0; i < RT_COUNT_OF(cases); i++) {
        rt_comparison total = {0};
        set_float_mode(FE_UPWARD, true);
        rt_compare(RT_F64, &cases[i].a, RT_F64, &cases[i].b, 1, cases[i].atol, cases[i].rtol,
                   &total);
        set_float_mode(FE_TONEAREST, false);
        expect(cases[i].what, total, cases[i].expected);
    }
}

static void test_other_types(void)
{
    const int64_t large = (int64_t)1 << 62;
    expect("neighbours", exactly(RT_I64, &(int64_t){-large - 1}, RT_I64, &(int64_t){-large}),
           (rt_comparison){1, 1, 1, 0x1p-62});
    expect("integer and double", exactly(RT_I64, &(int64_t){large + 1}, RT_F64, &(double){0x1p62}),
           (rt_comparison){1, 1, 1, 0x1p-62});
    expect("rounded up", exactly(RT_U64, &(uint64_t){UINT64_MAX}, RT_F32, &(float){0x1p64f}),
           (rt_comparison){1, 1, 1, 0x1p-64});
    expect("same bits", exactly(RT_U64, &(uint64_t){UINT64_MAX}, RT_I64, &(int64_t){-1}),
           (rt_comparison){1, 1, 0x1p64, 0x1p64});
    expect("same value", exactly(RT_I8, &(int8_t){-2}, RT_BF16, &(uint16_t){0xC000}),
           (rt_comparison){0});
    expect("NaNs", exactly(RT_F32, &(float){NAN}, RT_F64, &(double){NAN}), (rt_comparison){0});
    expect("infinities", exactly(RT_F32, &(float){INFINITY}, RT_F64, &(double){INFINITY}),
           (rt_comparison){0});
    expect("modulus", exactly(RT_C64, (float[]){9, 12}, RT_C128, (double[]){6, 8}),
           (rt_comparison){1, 1, 5, 0.5});
    expect("imaginary NaN", exactly(RT_C64, (float[]){1, NAN}, RT_F32, &(float){1}),
           (rt_comparison){1, 1, NAN, NAN});
}

static void test_totals(void)
{
    enum {
        COUNT = 1000
    };
    float a[COUNT], b[COUNT];
    for (int i = 0; i < COUNT; i++)
        a[i] = b[i] = (float)i;
    a[2] = 3;
    a[512] = 516;
    a[COUNT - 1] += 2;
    rt_comparison total = {0};
    rt_compare(RT_F32, a, RT_F32, b, COUNT, 1, 0, &total);
    expect("several blocks", total, (rt_comparison){3, 2, 4, 0.5});

    rt_comparison_merge(&total, &(rt_comparison){1, 1, NAN, NAN});
    rt_compare(RT_F32, a, RT_F32, b, COUNT, 1, 0, &total);
    expect("NaN stays", total, (rt_comparison){7, 5, NAN, NAN});
}

int main(void)
{
    test_doubles();
    test_other_types();
    test_totals();
    return 0;
}
