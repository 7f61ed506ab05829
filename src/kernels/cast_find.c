/* C has no closures, so each pair of dtypes needs a function that hands the pair to rt_cast(). */
#include "kernels/kernels.h"

/* The dtypes that are not packed. A macro cannot expand inside itself, hence two lists. */
/* clang-format off */
#define EACH_SOURCE(X)                                                                             \
    X(BOOL) X(U8) X(I8) X(U16) X(I16) X(U32) X(I32) X(U64) X(I64) X(F16) X(BF16) X(F32) X(F64)     \
    X(C64) X(C128) X(F8_E4M3) X(F8_E5M2) X(F8_E4M3FNUZ) X(F8_E5M2FNUZ) X(F8_E8M0)
#define EACH_TARGET(X, S)                                                                          \
    X(S, BOOL) X(S, U8) X(S, I8) X(S, U16) X(S, I16) X(S, U32) X(S, I32) X(S, U64) X(S, I64)       \
    X(S, F16) X(S, BF16) X(S, F32) X(S, F64) X(S, C64) X(S, C128) X(S, F8_E4M3) X(S, F8_E5M2)      \
    X(S, F8_E4M3FNUZ) X(S, F8_E5M2FNUZ) X(S, F8_E8M0)
/* clang-format on */

#define FUNCTION(S, T)                                                                             \
    static bool S##_to_##T(const void *from, void *to, size_t count)                               \
    {                                                                                              \
        return rt_cast(RT_##S, from, RT_##T, to, count);                                           \
    }
#define FUNCTIONS(S) EACH_TARGET(FUNCTION, S)
EACH_SOURCE(FUNCTIONS)

#define ENTRY(S, T) [RT_##S][RT_##T] = S##_to_##T,
#define ENTRIES(S) EACH_TARGET(ENTRY, S)
static const rt_cast_fn casts[RT_DTYPE_END][RT_DTYPE_END] = {EACH_SOURCE(ENTRIES)};

rt_cast_fn rt_cast_find(rt_dtype from, rt_dtype to)
{
    return from != to && rt_dtype_name(from) && rt_dtype_name(to) ? casts[from][to] : NULL;
}
