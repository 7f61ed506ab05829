#include "base/numbers.h"
#include "kernels/bits.h"
#include "kernels/float_mode.h"
#include "kernels/values.h"

#include <math.h>

typedef struct tolerance {
    double absolute;
    double relative;
} tolerance;

/* What rounding took from an integer on its way to a double. Every step here is exact. */
static inline double residue(const rt_values *values, size_t i)
{
    if (!rt_values_are_integers(values))
        return 0;
    uint64_t low = values->integer[i] & UINT32_MAX, high = values->integer[i] - low;
    double exact_high = values->kind == RT_KIND_SIGNED ? (double)(int64_t)high : (double)high;
    return (double)low - (values->real[i] - exact_high);
}

/* Zero for equal infinities too. */
static inline double difference(double a, double b)
{
    return a == b ? 0 : a - b;
}

static inline double modulus(double real, double imaginary)
{
    return imaginary == 0 ? fabs(real) : hypot(real, imaginary);
}

/* |a - b|: zero for two NaNs, and NaN for one. */
static inline double distance(const rt_values *a, const rt_values *b, size_t i)
{
    bool a_is_nan = isunordered(a->real[i], a->imaginary[i]);
    bool b_is_nan = isunordered(b->real[i], b->imaginary[i]);
    if (a_is_nan || b_is_nan)
        return a_is_nan == b_is_nan ? 0 : NAN;
    double real = difference(a->real[i], b->real[i]) + (residue(a, i) - residue(b, i));
    return modulus(real, difference(a->imaginary[i], b->imaginary[i]));
}

/* The larger, or NaN if either is. */
static inline double worse(double a, double b)
{
    return isnan(a) || a > b ? a : b;
}

static rt_comparison compare_values(const rt_values *a, const rt_values *b, tolerance allowed)
{
    rt_comparison result = {0};
    for (size_t i = 0; i < a->count; i++) {
        double error = distance(a, b, i);
        if (error == 0)
            continue;
        double scale = modulus(b->real[i], b->imaginary[i]);
        bool is_close = isfinite(error) && error <= allowed.absolute + allowed.relative * scale;
        result.unequal++;
        result.outside += !is_close;
        result.max_abs_error = worse(result.max_abs_error, error);
        result.max_rel_error = worse(result.max_rel_error, isinf(error) ? error : error / scale);
    }
    return result;
}

/* compare_values() for the usual block, of real numbers whose distances are finite, with no branch
 * that is hard to predict. Returns false for any other block. */
static bool compare_ordinary(const rt_values *a, const rt_values *b, tolerance allowed,
                             rt_comparison *out)
{
    if (a->kind != RT_KIND_FLOAT || b->kind != RT_KIND_FLOAT)
        return false;
    rt_comparison result = {0};
    for (size_t i = 0; i < a->count; i++) {
        double error = fabs(a->real[i] - b->real[i]), scale = fabs(b->real[i]);
        if (!isfinite(error))
            return false;
        double relative = error / scale; /* NaN for two zeros, which the maximum passes over. */
        result.unequal += error > 0;
        result.outside += error > allowed.absolute + allowed.relative * scale;
        result.max_abs_error = RT_MAX(error, result.max_abs_error);
        result.max_rel_error = RT_MAX(relative, result.max_rel_error);
    }
    *out = result;
    return true;
}

RT_SPECIALISED uint64_t count_unequal_of(size_t size, const char *a, const char *b, size_t count)
{
    uint64_t unequal = 0;
    for (size_t i = 0; i < count; i++)
        unequal += memcmp(a + i * size, b + i * size, size) != 0;
    return unequal;
}

static uint64_t count_unequal(size_t size, const char *a, const char *b, size_t count)
{
    switch (size) {
    case 1:
        return count_unequal_of(1, a, b, count);
    case 2:
        return count_unequal_of(2, a, b, count);
    case 4:
        return count_unequal_of(4, a, b, count);
    default:
        return count_unequal_of(size, a, b, count);
    }
}

static rt_comparison compare_block(rt_dtype a_dtype, const char *a, rt_dtype b_dtype, const char *b,
                                   size_t count, tolerance allowed)
{
    size_t size = rt_dtype_size(a_dtype);
    if (a_dtype == b_dtype && memcmp(a, b, count * size) == 0)
        return (rt_comparison){0};
    rt_values a_values, b_values;
    rt_values_load(rt_isa_chosen(), a_dtype, a, count, &a_values);
    rt_values_load(rt_isa_chosen(), b_dtype, b, count, &b_values);
    rt_comparison result;
    if (!compare_ordinary(&a_values, &b_values, allowed, &result))
        result = compare_values(&a_values, &b_values, allowed);
    if (a_dtype == b_dtype)
        result.unequal = count_unequal(size, a, b, count);
    return result;
}

void rt_compare(rt_dtype a_dtype, const void *a, rt_dtype b_dtype, const void *b, size_t count,
                double atol, double rtol, rt_comparison *total)
{
    size_t a_size = rt_dtype_size(a_dtype), b_size = rt_dtype_size(b_dtype);
    if (count == 0 || (a_dtype == b_dtype && memcmp(a, b, count * a_size) == 0))
        return;
    rt_float_mode callers = rt_float_mode_enter();
    for (size_t done = 0; done < count; done += RT_VALUES_MAX) {
        rt_comparison part = compare_block(
            a_dtype, (const char *)a + done * a_size, b_dtype, (const char *)b + done * b_size,
            RT_MIN(count - done, RT_VALUES_MAX), (tolerance){atol, rtol});
        rt_comparison_merge(total, &part);
    }
    rt_float_mode_leave(callers);
}

void rt_comparison_merge(rt_comparison *total, const rt_comparison *part)
{
    rt_float_mode callers = rt_float_mode_enter();
    total->unequal += part->unequal;
    total->outside += part->outside;
    total->max_abs_error = worse(total->max_abs_error, part->max_abs_error);
    total->max_rel_error = worse(total->max_rel_error, part->max_rel_error);
    rt_float_mode_leave(callers);
}
