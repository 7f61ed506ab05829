/* Each instruction set's casts against the scalar ones, bit for bit and in every float mode. */
#include "support.h"

#include "base/numbers.h"

#include <fenv.h>
#include <math.h>

enum {
    PATTERNS = 1 << 16,
    MAX_INPUTS = 8 * PATTERNS,
    MAX_TAIL = 50,
    UNTOUCHED = 0xA5
};

static const rt_dtype floats[] = {RT_F64, RT_F32, RT_F16, RT_BF16, RT_F8_E4M3, RT_F8_E5M2};
static char inputs[MAX_INPUTS * 8], expected[MAX_INPUTS * 8], actual[MAX_INPUTS * 8];

/* Every upper half of an f32, with lower halves at and beside the ties of bf16 and f16. */
static uint32_t f32_edge(size_t i)
{
    static const uint32_t ties[] = {0, 0x8000, 0x1000, 0xF000};
    uint32_t tie = (uint32_t)(i / 8) << 16 | ties[i / 2 % 4];
    return i % 2 == 0 ? tie : tie + (random_bits() & 1 ? 1 : UINT32_MAX);
}

/* An edge of f32, moved to or beside one of f32's own ties; or, now and then, anything. */
static uint64_t f64_edge(size_t i)
{
    double value = rt_f32_from_bits(f32_edge(i));
    uint64_t tie = rt_bits_at(&value, 0, 8) + ((uint64_t)random_below(3) << 28) - (1u << 28);
    return random_below(8) == 0 ? random_bits() : tie + (uint64_t)random_below(3) - 1;
}

static size_t make_inputs(rt_dtype dtype)
{
    size_t size = rt_dtype_size(dtype), count = size > 2 ? MAX_INPUTS : (size_t)1 << 8 * size;
    for (size_t i = 0; i < count; i++)
        rt_set_bits_at(inputs, i, size, size == 8 ? f64_edge(i) : size == 4 ? f32_edge(i) : i);
    return count;
}

static void check_cast(const rt_isa *isa, rt_dtype from_dtype, const char *from, rt_dtype to_dtype,
                       char *to, size_t count)
{
    bool overflows = rt_cast_with(&rt_isa_scalar, from_dtype, from, to_dtype, expected, count);
    CHECK(rt_cast_with(isa, from_dtype, from, to_dtype, to, count) == overflows &&
              memcmp(to, expected, count * rt_dtype_size(to_dtype)) == 0,
          "%s: %zu of %s to %s", isa->name, count, rt_dtype_name(from_dtype),
          rt_dtype_name(to_dtype));
}

/* Short runs, so that one overflow does not hide what the flag says of the others. */
static void test_patterns(const rt_isa *isa, rt_dtype from, rt_dtype to, size_t count)
{
    check_cast(isa, from, inputs, to, actual, count);
    for (size_t first = 0; first < count; first += 32)
        check_cast(isa, from, inputs + first * rt_dtype_size(from), to, actual, 32);
}

static void test_tails(const rt_isa *isa, rt_dtype from, rt_dtype to, guarded in, guarded out)
{
    for (size_t count = 0; count <= MAX_TAIL; count++) {
        size_t from_bytes = count * rt_dtype_size(from), to_bytes = count * rt_dtype_size(to);
        check_cast(isa, from, in.start, to, out.start, count);
        check_cast(isa, from, in.end - from_bytes, to, out.end - to_bytes, count);

        char *odd = out.start + 1 + random_below(31);
        odd[-1] = odd[to_bytes] = (char)UNTOUCHED;
        check_cast(isa, from, in.start + random_below(32), to, odd, count);
        CHECK(odd[-1] == (char)UNTOUCHED && odd[to_bytes] == (char)UNTOUCHED, "%s: overrun",
              isa->name);
    }
}

static void test_modes(const rt_isa *isa, rt_dtype from, rt_dtype to, size_t count)
{
    static const int roundings[] = {FE_TONEAREST, FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO};
    bool overflows = rt_cast_with(&rt_isa_scalar, from, inputs, to, expected, count);
    for (size_t i = 0; i < RT_COUNT_OF(roundings); i++) {
        set_float_mode(roundings[i], i % 2 == 0);
        bool flushed = flushes_subnormals();
        bool overflowed = rt_cast_with(isa, from, inputs, to, actual, count);
        CHECK(fegetround() == roundings[i] && flushes_subnormals() == flushed, "the mode was lost");
        set_float_mode(FE_TONEAREST, false);
        CHECK(overflowed == overflows && memcmp(actual, expected, count * rt_dtype_size(to)) == 0,
              "%s: %s to %s in mode %zu", isa->name, rt_dtype_name(from), rt_dtype_name(to), i);
    }
}

/* Casts one value among zeros from each place in turn: every lane, and the tail. */
static void check_lone_value(const rt_isa *isa, rt_dtype to, double value, bool overflows)
{
    for (size_t i = 0; i < MAX_TAIL; i++) {
        double values[MAX_TAIL] = {0};
        values[i] = i % 3 ? value : -value;
        CHECK(rt_cast_with(isa, RT_F64, values, to, actual, MAX_TAIL) == overflows,
              "%s: %a at %zu to %s", isa->name, values[i], i, rt_dtype_name(to));
    }
}

static void test_overflow(const rt_isa *isa)
{
    static const struct {
        rt_dtype dtype;
        double last_to_fit, first_to_overflow;
    } limits[] = {
        {RT_F32, 0x1.FFFFFEFFFFFFFp127, 0x1.FFFFFFp127},
        {RT_BF16, 0x1.FEFFFEp127, 0x1.FFp127},
        {RT_F16, 0x1.FFDFFEp15, 65520},
        {RT_F8_E5M2, 0x1.DFFFFEp15, 61440},
        {RT_F8_E4M3, 464, 0x1.D00002p8},
    };
    for (size_t i = 0; i < RT_COUNT_OF(limits); i++) {
        check_lone_value(isa, limits[i].dtype, limits[i].last_to_fit, false);
        check_lone_value(isa, limits[i].dtype, limits[i].first_to_overflow, true);
        check_lone_value(isa, limits[i].dtype, 1e300, true);
        check_lone_value(isa, limits[i].dtype, INFINITY, false);
        check_lone_value(isa, limits[i].dtype, NAN, false);
    }
}

static void test_row(const rt_isa *isa)
{
    guarded in = guarded_new(4 * RT_KIB), out = guarded_new(4 * RT_KIB);
    fill_randomly(in.start, (size_t)(in.end - in.start));
    for (size_t i = 0; i < RT_COUNT_OF(floats); i++) {
        size_t count = make_inputs(floats[i]);
        for (size_t j = 0; j < RT_COUNT_OF(floats); j++) {
            if (i == j)
                continue;
            test_patterns(isa, floats[i], floats[j], count);
            test_tails(isa, floats[i], floats[j], in, out);
            if (floats[i] == RT_F32 || floats[j] == RT_F32) /* The others are made of these. */
                test_modes(isa, floats[i], floats[j], count);
        }
    }
    test_overflow(isa);
}

int main(void)
{
    for_each_isa(test_row);
    return 0;
}
