#include "params/batch.h"

#include "params/sharing.h"

#include <string.h>

rt_status rt_batch_begin(const rt_run_opts *run, bool is_kept, rt_copy_plan **out, rt_error *err)
{
    rt_copy_plan *batch = *out = rt_alloc(1, sizeof *batch, err);
    if (!batch)
        return RT_ERR_NOMEM;
    batch->is_kept = is_kept;
    batch->moves_seen = rt_tensor_move_count();
    rt_status status = rt_plan_new(run, &batch->plan, err);
    if (status != RT_OK) {
        free(batch);
        *out = NULL;
    }
    return status;
}

void rt_copy_plan_free(rt_copy_plan *plan)
{
    if (!plan)
        return;
    rt_plan_free(plan->plan);
    for (size_t i = 0; i < plan->watched.count; i++)
        rt_tensor_release(plan->watched.items[i]);
    free((void *)plan->watched.items);
    rt_arena_free(&plan->names);
    free(plan);
}

rt_status rt_batch_add(rt_copy_plan *batch, size_t index, const rt_tensor *named,
                       const rt_tensor *from, const rt_tensor *to, rt_error *err)
{
    const char *name = rt_tensor_label(named);
    if (batch->is_kept && named->attributes.name)
        name = rt_arena_text(&batch->names, name, strlen(name), err);
    rt_status status = name ? rt_plan_add_tensor(batch->plan, name, from, to, err) : RT_ERR_NOMEM;
    if (status != RT_OK)
        rt_error_prefix(err, "item %zu: ", index);
    return status;
}

rt_status rt_batch_watch(rt_copy_plan *batch, rt_tensor *const *tensors, size_t count,
                         rt_error *err)
{
    for (size_t i = 0; i < count; i++) {
        if (!tensors[i])
            continue;
        RT_TRY(rt_list_push(&batch->watched, tensors[i], err));
        rt_tensor_retain(tensors[i]);
    }
    return RT_OK;
}

rt_status rt_batch_keep(rt_copy_plan **batch, rt_status status, rt_error *err)
{
    if (status == RT_OK)
        status = rt_plan_finish((*batch)->plan, err);
    if (status != RT_OK) {
        rt_copy_plan_free(*batch);
        *batch = NULL;
    }
    return status;
}

rt_status rt_batch_run_once(rt_copy_plan *batch, rt_status status, rt_error *err)
{
    if (status == RT_OK)
        status = rt_plan_run(batch->plan, err);
    rt_copy_plan_free(batch);
    return status;
}

rt_status rt_copy_plan_run(rt_copy_plan *plan, rt_error *err)
{
    if (!plan)
        return rt_fail(err, RT_ERR_ARG, "`plan` is NULL");
    uint64_t moves = rt_tensor_move_count();
    for (size_t i = 0; moves != plan->moves_seen && i < plan->watched.count; i++) {
        const rt_tensor *tensor = plan->watched.items[i];
        if (tensor->last_move > plan->moves_seen)
            return rt_fail(err, RT_ERR_ARG,
                           "tensor '%s' has moved since the plan was made; make a new plan",
                           rt_tensor_label(tensor));
    }
    plan->moves_seen = moves;
    return rt_plan_run(plan->plan, err);
}

static rt_status add_pairs(rt_copy_plan *batch, rt_tensor *const *from, rt_tensor *const *to,
                           size_t count, rt_error *err)
{
    size_t *last = rt_alloc(count, sizeof *last, err);
    rt_status status = last ? rt_tensors_find_ties(to, from, count, last, err) : RT_ERR_NOMEM;
    for (size_t i = 0; status == RT_OK && i < count; i++) {
        const rt_tensor *named = from[i] && !rt_tensor_name(to[i]) ? from[i] : to[i];
        if (last[i] == i)
            status = rt_batch_add(batch, i, named, from[i], to[i], err);
    }
    free(last);
    return status;
}

rt_status rt_tensors_copy(rt_tensor *const *from, rt_tensor *const *to, size_t count,
                          const rt_run_opts *run, rt_error *err)
{
    rt_copy_plan *batch;
    RT_TRY(rt_batch_begin(run, false, &batch, err));
    return rt_batch_run_once(batch, add_pairs(batch, from, to, count, err), err);
}

static rt_status watch_and_add_pairs(rt_copy_plan *batch, rt_tensor *const *from,
                                     rt_tensor *const *to, size_t count, rt_error *err)
{
    RT_TRY(rt_batch_watch(batch, from, count, err));
    RT_TRY(rt_batch_watch(batch, to, count, err));
    return add_pairs(batch, from, to, count, err);
}

rt_status rt_copy_plan_new(rt_tensor *const *from, rt_tensor *const *to, size_t count,
                           const rt_run_opts *run, rt_copy_plan **out, rt_error *err)
{
    RT_TRY(rt_clear_output(out, err));
    if (count && !from)
        return rt_fail(err, RT_ERR_ARG, "`from` is NULL, not a list");
    RT_TRY(rt_tensors_check_given(to, count, err));
    RT_TRY(rt_batch_begin(run, true, out, err));
    return rt_batch_keep(out, watch_and_add_pairs(*out, from, to, count, err), err);
}
