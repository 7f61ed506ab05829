#include "params/copy.h"

#include "base/text.h"

static rt_status check_source(const char *name, const rt_tensor *from, const rt_tensor *to,
                              rt_error *err)
{
    if (!rt_tensors_agree_in_shape(from, to))
        return rt_fail(err, RT_ERR_ARG, "tensor '%s': cannot copy shape %s to shape %s", name,
                       rt_show_dims(from->elements.ndim, from->elements.shape).text,
                       rt_show_dims(to->elements.ndim, to->elements.shape).text);
    if (rt_tensor_is_meta(from) && !rt_tensor_is_meta(to))
        return rt_fail(err, RT_ERR_ARG, "tensor '%s' is on meta, and has no values to copy", name);
    return RT_OK;
}

/* Whether a copy to another device only moves one range of bytes. Bands are row-major, so they
 * would turn a channels-last tensor over and back again for nothing. */
static bool travels_as_it_lies(const rt_elements *from, const rt_elements *to)
{
    return from->block->device != to->block->device && from->dtype == to->dtype &&
           !rt_dtype_is_packed(to->dtype) && rt_dims_equal(to->ndim, from->strides, to->strides) &&
           rt_is_dense(to->ndim, to->shape, to->strides);
}

rt_status rt_plan_add_tensor(rt_plan *plan, const char *name, const rt_tensor *from,
                             const rt_tensor *to, rt_error *err)
{
    if (from)
        RT_TRY(check_source(name, from, to, err));
    if (rt_tensor_is_meta(to) || !rt_tensor_element_count(to) ||
        (from && rt_tensors_coincide(from, to)))
        return RT_OK;
    RT_TRY(rt_tensor_check_writable(to, name, err));
    if (from && rt_tensors_overlap(from, to))
        return rt_fail(err, RT_ERR_ARG, "tensor '%s': the source and the destination overlap",
                       name);

    const rt_elements *target = &to->elements;
    rt_view from_view = from ? rt_tensor_as_view(from) : (rt_view){0};
    rt_view to_view = rt_tensor_as_view(to);
    if (from && travels_as_it_lies(&from->elements, target)) {
        int64_t count = rt_tensor_element_count(to);
        from_view.strides = to_view.strides = NULL;
        return rt_plan_add_copy(plan, name, 1, &count, target->dtype, &from_view, target->dtype,
                                &to_view, err);
    }
    return rt_plan_add_copy(plan, name, target->ndim, target->shape,
                            from ? from->elements.dtype : target->dtype, &from_view, target->dtype,
                            &to_view, err);
}

rt_status rt_entry_of_tensor(rt_arena *arena, const rt_label *label, const rt_tensor *tensor,
                             rt_entry **out, rt_error *err)
{
    const rt_elements *elements = &tensor->elements;
    rt_view view = rt_tensor_as_view(tensor);
    RT_TRY(rt_entry_new(arena, label, elements->dtype, elements->ndim, elements->shape, out, err));
    return rt_entry_add_piece(arena, *out, NULL, NULL, &view, RT_NO_RANK, err);
}

static rt_status copy_now(const char *name, const rt_tensor *from, const rt_tensor *to,
                          const rt_run_opts *run, rt_error *err)
{
    rt_plan *plan;
    RT_TRY(rt_plan_new(run, &plan, err));
    rt_status status = rt_plan_add_tensor(plan, name, from, to, err);
    if (status == RT_OK)
        status = rt_plan_run(plan, err);
    rt_plan_free(plan);
    return status;
}

/* Fills the new tensor `*out`, or drops it. */
static rt_status fill(const rt_tensor *from, const rt_run_opts *run, rt_tensor **out, rt_error *err)
{
    rt_status status = copy_now(rt_tensor_label(from ? from : *out), from, *out, run, err);
    if (status != RT_OK) {
        rt_tensor_release(*out);
        *out = NULL;
    }
    return status;
}

rt_status rt_tensor_zeros(rt_dtype dtype, int ndim, const int64_t *shape, rt_device *device,
                          rt_tensor **out, rt_error *err)
{
    RT_TRY(rt_tensor_empty(dtype, ndim, shape, device, out, err));
    return fill(NULL, NULL, out, err);
}

rt_status rt_tensor_clone(const rt_tensor *source, rt_dtype dtype, rt_device *device,
                          const rt_run_opts *run, rt_tensor **out, rt_error *err)
{
    RT_TRY(rt_clear_output(out, err));
    RT_TRY(rt_tensor_check_given(source, "source", err));
    RT_TRY(rt_tensor_empty_like(source, dtype, device, out, err));
    return fill(source, run, out, err);
}

rt_status rt_tensor_copy(const rt_tensor *from, rt_tensor *to, const rt_run_opts *run,
                         rt_error *err)
{
    RT_TRY(rt_tensor_check_given(from, "from", err));
    RT_TRY(rt_tensor_check_given(to, "to", err));
    const char *name = rt_tensor_label(rt_tensor_name(to) ? to : from);
    if (!rt_tensors_overlap(from, to) || rt_tensors_coincide(from, to))
        return copy_now(name, from, to, run, err);

    rt_tensor *spare;
    RT_TRY(rt_tensor_clone(from, RT_DTYPE_NONE, NULL, run, &spare, err));
    rt_status status = copy_now(name, spare, to, run, err);
    rt_tensor_release(spare);
    return status;
}
