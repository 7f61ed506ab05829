/* What the engine knows about each element type. */
#ifndef RT_KERNELS_DTYPE_H
#define RT_KERNELS_DTYPE_H

#include "retensor/dtype.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    RT_DTYPE_END = RT_F4 + 1
};

typedef enum rt_dtype_kind {
    RT_KIND_BOOL,
    RT_KIND_UNSIGNED,
    RT_KIND_SIGNED,
    RT_KIND_FLOAT,
    RT_KIND_COMPLEX
} rt_dtype_kind;

typedef struct rt_dtype_traits {
    const char *name;       /* In safetensors. */
    const char *torch_name; /* Without "torch."; NumPy's too, where it has the type. */
    unsigned bits;
    rt_dtype_kind kind;
} rt_dtype_traits;

/* `dtype` must be a type. */
const rt_dtype_traits *rt_dtype_traits_of(rt_dtype dtype);

/* By exact name; RT_DTYPE_NONE if there is no such type. */
rt_dtype rt_dtype_from_name(const char *name);
rt_dtype rt_dtype_from_torch_name(const char *name);

static inline bool rt_dtype_is_float(rt_dtype dtype)
{
    return rt_dtype_traits_of(dtype)->kind == RT_KIND_FLOAT;
}

/* Whether elements are narrower than a byte. Kernels take only types that are not. */
static inline bool rt_dtype_is_packed(rt_dtype dtype)
{
    return rt_dtype_bits(dtype) < 8;
}

static inline size_t rt_dtype_size(rt_dtype dtype)
{
    return rt_dtype_bits(dtype) / 8;
}

/* The bytes that `count` elements take. Exact for any count whose result fits. */
static inline uint64_t rt_dtype_bytes(rt_dtype dtype, uint64_t count)
{
    uint64_t bits = rt_dtype_bits(dtype);
    return count / 8 * bits + (count % 8 * bits + 7) / 8;
}

#endif
