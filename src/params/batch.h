/* Many copies between live tensors, checked together and run as one plan. */
#ifndef RT_PARAMS_BATCH_H
#define RT_PARAMS_BATCH_H

#include "params/copy.h"
#include "retensor/vector.h"

/* A plan that runs at once only borrows its tensors. One that is kept watches them. */
struct rt_copy_plan {
    rt_plan *plan;
    bool is_kept;
    RT_LIST(rt_tensor *) watched;
    uint64_t moves_seen; /* The move count when all of them were last known to be in place. */
    rt_arena names;
};

rt_status rt_batch_begin(const rt_run_opts *run, bool is_kept, rt_copy_plan **out, rt_error *err);

/* Like rt_plan_add_tensor(), for item `index` of a caller's list, which messages call `named`. */
rt_status rt_batch_add(rt_copy_plan *batch, size_t index, const rt_tensor *named,
                       const rt_tensor *from, const rt_tensor *to, rt_error *err);

/* Makes a kept plan hold these tensors, NULLs aside, and refuse to run once one is rebound. */
rt_status rt_batch_watch(rt_copy_plan *batch, rt_tensor *const *tensors, size_t count,
                         rt_error *err);

/* Both take the status of what went before. The first frees `*batch` if anything failed; the second
 * runs the batch unless something did, and always frees it. */
rt_status rt_batch_keep(rt_copy_plan **batch, rt_status status, rt_error *err);
rt_status rt_batch_run_once(rt_copy_plan *batch, rt_status status, rt_error *err);

/* What a plan from rt_copy_plan_new() would do, once. */
rt_status rt_tensors_copy(rt_tensor *const *from, rt_tensor *const *to, size_t count,
                          const rt_run_opts *run, rt_error *err);

#endif
