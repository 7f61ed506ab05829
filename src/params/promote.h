/* The dtype in which tensors of two dtypes are joined, by PyTorch's rules. */
#ifndef RT_PARAMS_PROMOTE_H
#define RT_PARAMS_PROMOTE_H

#include "kernels/dtype.h"

/* RT_DTYPE_NONE if there is none. */
rt_dtype rt_dtype_promote(rt_dtype a, rt_dtype b);

#endif
