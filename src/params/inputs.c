#include "params/inputs.h"

#include "params/copy.h"
#include "tree/tree.h"

typedef struct copying {
    rt_plan *plan;
    rt_device *device; /* NULL when cloning. */
} copying;

static bool is_tensor(void *context, const rt_tree *node)
{
    (void)context;
    return rt_leaf_tensor(node->info.leaf) != NULL;
}

/* Release `*out` even on failure. */
static rt_status plan_copy(const copying *job, const rt_tensor *source, rt_tensor **out,
                           rt_error *err)
{
    RT_TRY(rt_tensor_empty_like(source, RT_DTYPE_NONE, job->device, out, err));
    (*out)->attributes.requires_grad = rt_tensor_requires_grad(source);
    return rt_plan_add_tensor(job->plan, rt_tensor_label(source), source, *out, err);
}

static rt_status copy_leaf(void *context, const rt_tree *const *nodes, rt_tree **out, rt_error *err)
{
    const copying *job = context;
    rt_leaf leaf = nodes[0]->info.leaf;
    const rt_tensor *source = leaf.value, *grad = rt_tensor_grad(source);
    if (rt_tensor_device(source) == job->device)
        return rt_tree_new_leaf(leaf, out, err);

    rt_tensor *copy = NULL;
    rt_status status = plan_copy(job, source, &copy, err);
    if (status == RT_OK && grad && !job->device)
        status = plan_copy(job, grad, &copy->attributes.grad, err);
    if (status == RT_OK)
        status = rt_tree_new_leaf((rt_leaf){leaf.type, copy}, out, err);
    rt_tensor_release(copy);
    return status;
}

static rt_status plan_copies(copying job, const rt_tree *inputs, rt_tree **out, rt_error *err)
{
    return rt_tree_nested_map(inputs, is_tensor, "tensors", copy_leaf, &job, out, err);
}

rt_status rt_plan_add_moved_inputs(rt_plan *plan, const rt_tree *inputs, rt_device *device,
                                   rt_tree **out, rt_error *err)
{
    return plan_copies((copying){plan, device}, inputs, out, err);
}

rt_status rt_clone_inputs(const rt_tree *inputs, const rt_run_opts *run, rt_tree **out,
                          rt_error *err)
{
    RT_TRY(rt_clear_output(out, err));
    if (!inputs)
        return rt_fail(err, RT_ERR_ARG, "rt_clone_inputs: an argument is NULL");
    rt_plan *plan;
    RT_TRY(rt_plan_new(run, &plan, err));
    rt_status status = plan_copies((copying){plan}, inputs, out, err);
    if (status == RT_OK)
        status = rt_plan_run(plan, err);
    rt_plan_free(plan);
    if (status != RT_OK) {
        rt_tree_free(*out);
        *out = NULL;
    }
    return status;
}
