/* Which tensors of a list share memory. */
#ifndef RT_PARAMS_SHARING_H
#define RT_PARAMS_SHARING_H

#include "tensor/tensor.h"

/* Sets `last[i]` to the last index whose tensor has the same memory as `tensors[i]`, and refuses
 * any two that overlap otherwise.
 *
 * `sources` may be NULL, as may each of them. If not, `sources[i]` is to be copied to `tensors[i]`,
 * and must either coincide with it or overlap none of `tensors`. */
rt_status rt_tensors_find_ties(rt_tensor *const *tensors, rt_tensor *const *sources, size_t count,
                               size_t *last, rt_error *err);

/* Refuses a list that is NULL, or has a NULL in it. */
rt_status rt_tensors_check_given(rt_tensor *const *tensors, size_t count, rt_error *err);

#endif
