/* The scalar floating-point casts, against a search for the nearest value that a format has. */
#include "support.h"

#include <inttypes.h>
#include <math.h>

typedef struct format {
    rt_dtype dtype;
    int mantissa_bits;
    int bias;
    uint32_t largest;
    double beyond; /* What overflow gives. It is NaN where zero has no sign. */
} format;

static const format formats[] = {
    {RT_F16, 10, 15, 0x7BFF, INFINITY},  {RT_BF16, 7, 127, 0x7F7F, INFINITY},
    {RT_F8_E5M2, 2, 15, 0x7B, INFINITY}, {RT_F8_E4M3, 3, 7, 0x7E, 448},
    {RT_F8_E5M2FNUZ, 2, 16, 0x7F, NAN},  {RT_F8_E4M3FNUZ, 3, 8, 0x7F, NAN},
};

/* The value of each code without its sign, up to one step beyond the largest. */
static double ladder[1 << 15];

static void build_ladder(const format *f)
{
    uint32_t one = 1u << f->mantissa_bits;
    for (uint32_t code = 0; code <= f->largest + 1; code++) {
        int exponent = (int)(code / one), scale = -f->bias - f->mantissa_bits;
        ladder[code] =
            exponent ? ldexp(one + code % one, exponent + scale) : ldexp(code, 1 + scale);
    }
}

static double decode(const format *f, uint32_t code)
{
    uint32_t sign = 1u << (rt_dtype_bits(f->dtype) - 1), magnitude = code & ~sign;
    if (isnan(f->beyond) && code == sign)
        return NAN;
    double value = magnitude <= f->largest ? ladder[magnitude] : NAN;
    if (isinf(f->beyond) && magnitude == f->largest + 1)
        value = INFINITY;
    return code & sign ? -value : value;
}

static uint32_t nearest_rung(const format *f, double magnitude)
{
    uint32_t low = 0, high = f->largest + 1;
    while (high - low > 1) {
        uint32_t middle = (low + high) / 2;
        *(ladder[middle] <= magnitude ? &low : &high) = middle;
    }
    double halfway = (ladder[low] + ladder[high]) / 2;
    return magnitude < halfway || (magnitude == halfway && low % 2 == 0) ? low : high;
}

static bool same(double a, double b)
{
    return isnan(a) ? isnan(b) : a == b && !signbit(a) == !signbit(b);
}

static void check_narrowing(const format *f, float value)
{
    uint32_t rung = nearest_rung(f, fabsf(value));
    double expected = copysign(rung > f->largest ? f->beyond : ladder[rung], value);
    if (isnan(value))
        expected = NAN;
    if (isnan(f->beyond) && expected == 0)
        expected = 0;

    uint32_t code = 0;
    bool overflowed = rt_cast_with(&rt_isa_scalar, RT_F32, &value, f->dtype, &code, 1);
    CHECK(same(decode(f, code), expected) && overflowed == (isfinite(value) && rung > f->largest),
          "%a to %s gave %#" PRIx32 " and overflow %d", value, rt_dtype_name(f->dtype), code,
          overflowed);
}

static void check_around(const format *f, float value)
{
    const float near[] = {nextafterf(value, 0), value, nextafterf(value, INFINITY)};
    for (size_t i = 0; i < RT_COUNT_OF(near); i++) {
        check_narrowing(f, near[i]);
        check_narrowing(f, -near[i]);
    }
}

static void test_narrowing(const format *f)
{
    for (uint32_t code = 0; code <= f->largest; code++) {
        check_around(f, (float)ladder[code]);
        check_around(f, (float)((ladder[code] + ladder[code + 1]) / 2));
    }
    check_around(f, INFINITY);
    check_narrowing(f, rt_f32_from_bits(0x7F800001));
    check_narrowing(f, rt_f32_from_bits(0xFFFFFFFF));
    for (int i = 0; i < 50000; i++)
        check_narrowing(f, rt_f32_from_bits((uint32_t)random_bits()));
}

static void test_widening(const format *f)
{
    for (uint32_t code = 0; code < 1u << rt_dtype_bits(f->dtype); code++) {
        double value;
        bool overflowed = rt_cast_with(&rt_isa_scalar, f->dtype, &code, RT_F64, &value, 1);
        CHECK(!overflowed && same(value, decode(f, code)), "%s %#" PRIx32 " gave %a",
              rt_dtype_name(f->dtype), code, value);
    }
}

static void test_e8m0(void)
{
    for (int code = 0; code < 255; code++) {
        float power, below_tie = nextafterf(ldexpf(1.5f, code - 127), 0);
        rt_cast(RT_F8_E8M0, &code, RT_F32, &power, 1);
        CHECK(power == ldexp(1, code - 127), "e8m0 %d gave %a", code, power);

        const float values[] = {power, below_tie, 1.5f * power};
        uint8_t codes[3];
        bool overflowed = rt_cast(RT_F32, values, RT_F8_E8M0, codes, 3);
        int below_tie_code = code == 0 ? 1 : code; /* PyTorch rounds up all above 2^-127. */
        CHECK(codes[0] == code && codes[1] == below_tie_code && codes[2] == code + 1 &&
                  overflowed == (code == 254),
              "around %a to e8m0", power);
    }
}

int main(void)
{
    for (size_t i = 0; i < RT_COUNT_OF(formats); i++) {
        build_ladder(&formats[i]);
        test_widening(&formats[i]);
        test_narrowing(&formats[i]);
    }
    test_e8m0();
    return 0;
}
