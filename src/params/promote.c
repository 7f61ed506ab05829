#include "params/promote.h"

static rt_dtype_kind kind_of(rt_dtype dtype)
{
    return rt_dtype_traits_of(dtype)->kind;
}

static bool is_tiny_float(rt_dtype dtype)
{
    return rt_dtype_is_float(dtype) && rt_dtype_bits(dtype) <= 8;
}

static bool is_wide_unsigned(rt_dtype dtype)
{
    return kind_of(dtype) == RT_KIND_UNSIGNED && dtype != RT_U8;
}

rt_dtype rt_dtype_promote(rt_dtype a, rt_dtype b)
{
    if (a == b)
        return a;
    if (is_tiny_float(a) || is_tiny_float(b))
        return RT_DTYPE_NONE;

    /* Kinds are declared from the least general to the most. */
    bool a_leads =
        kind_of(a) != kind_of(b) ? kind_of(a) > kind_of(b) : rt_dtype_bits(a) > rt_dtype_bits(b);
    rt_dtype leader = a_leads ? a : b, other = a_leads ? b : a;
    if (is_wide_unsigned(a) || is_wide_unsigned(b))
        return rt_dtype_is_float(leader) ? leader : RT_DTYPE_NONE;
    if (leader == RT_I8 && other == RT_U8)
        return RT_I16;
    if (leader == RT_C64 && other == RT_F64)
        return RT_C128;
    bool are_both_halves = rt_dtype_is_float(other) && rt_dtype_bits(leader) == 16;
    return are_both_halves ? RT_F32 : leader;
}
