/* Puts parameters and gradients on their ranges, and tells whether they are still there. Everything
 * that can fail comes before the first rebinding. */
#include "params/flat.h"

#include "params/batch.h"

/* Arrays with room for both sides of every slot. */
typedef struct attachment {
    rt_flat *flat;
    rt_tensor **from, **to;
    size_t count;
    rt_tensor **new_grads;
} attachment;

static rt_tensor *occupant(const rt_flat_slot *slot, rt_flat_side side)
{
    return side == RT_FLAT_WEIGHTS ? slot->parameter : rt_tensor_grad(slot->parameter);
}

static bool is_attached(const rt_flat_slot *slot, rt_flat_side side)
{
    const rt_tensor *tensor = occupant(slot, side), *place = slot->places[side];
    if (!place)
        return true;
    return tensor ? rt_tensors_coincide(tensor, place) : !rt_tensor_requires_grad(slot->parameter);
}

/* The buffers are lent to callers, who could convert or rebind them like any tensor. */
static rt_status check_buffers(const rt_flat *flat, rt_flat_side side, rt_error *err)
{
    if (!flat)
        return rt_fail(err, RT_ERR_ARG, "`flat` is NULL");
    for (size_t i = 0; i < flat->groups.count; i++) {
        rt_tensor *const *buffers = flat->groups.items[i].buffers;
        if (buffers[side] &&
            (buffers[side]->last_move ||
             (side == RT_FLAT_GRADS && rt_tensor_grad(buffers[RT_FLAT_WEIGHTS]) != buffers[side])))
            return rt_fail(err, RT_ERR_ARG, "a buffer of group %zu was replaced; flatten again", i);
    }
    return RT_OK;
}

rt_status rt_flat_check_side(const rt_flat *flat, rt_flat_side side, rt_error *err)
{
    RT_TRY(check_buffers(flat, side, err));
    for (size_t i = 0; i < flat->count; i++) {
        if (!is_attached(&flat->slots[i], side))
            return rt_fail(err, RT_ERR_ARG, "item %zu: %s '%s' is detached from the flat buffer", i,
                           side == RT_FLAT_WEIGHTS ? "tensor" : "the gradient of",
                           rt_tensor_label(flat->slots[i].parameter));
    }
    return RT_OK;
}

rt_status rt_flat_check(const rt_flat *flat, rt_error *err)
{
    RT_TRY(rt_flat_check_side(flat, RT_FLAT_WEIGHTS, err));
    return rt_flat_check_side(flat, RT_FLAT_GRADS, err);
}

static rt_status check_still_fits(const rt_flat_slot *slot, size_t index, rt_error *err)
{
    const rt_tensor *parameter = slot->parameter, *place = slot->places[RT_FLAT_WEIGHTS];
    const rt_tensor *grad = slot->places[RT_FLAT_GRADS] ? rt_tensor_grad(parameter) : NULL;
    if (!rt_tensors_agree_in_kind(parameter, place))
        return rt_fail(
            err, RT_ERR_ARG,
            "item %zu: tensor '%s' has changed its shape, dtype or device; flatten again", index,
            rt_tensor_label(parameter));
    return grad ? rt_tensor_check_grad(parameter, grad, rt_tensor_label(parameter), err) : RT_OK;
}

/* Lists one copy for each range of a side. Of tied slots, any that has a tensor there provides it.
 */
static rt_status list_copies(attachment *job, rt_flat_side side, rt_error *err)
{
    const rt_flat *flat = job->flat;
    rt_tensor **from = job->from + job->count, **to = job->to + job->count;
    for (size_t i = 0; i < flat->count; i++) {
        const rt_flat_slot *slot = &flat->slots[i];
        rt_tensor *source = slot->places[side] ? occupant(slot, side) : NULL;
        size_t range = slot->last_tied;
        if (!from[range]) {
            from[range] = source;
            to[range] = slot->places[side];
        } else if (source && !rt_tensors_are_tied(source, from[range])) {
            return rt_fail(err, RT_ERR_ARG,
                           "item %zu: tensor '%s' is tied to another, but their %s are separate, "
                           "and one range cannot hold both",
                           i, rt_tensor_label(slot->parameter),
                           side == RT_FLAT_WEIGHTS ? "values" : "gradients");
        }
    }
    for (size_t range = 0; range < flat->count; range++) {
        rt_tensor *source = from[range], *place = to[range];
        from[range] = to[range] = NULL;
        if (place && !(source && rt_tensors_coincide(source, place))) {
            job->from[job->count] = source;
            job->to[job->count++] = place;
        }
    }
    return RT_OK;
}

static rt_status prepare(attachment *job, rt_error *err)
{
    for (size_t i = 0; i < job->flat->count; i++) {
        const rt_flat_slot *slot = &job->flat->slots[i];
        RT_TRY(check_still_fits(slot, i, err));
        if (!is_attached(slot, RT_FLAT_GRADS))
            RT_TRY(rt_tensor_detach(slot->places[RT_FLAT_GRADS], &job->new_grads[i], err));
    }
    RT_TRY(list_copies(job, RT_FLAT_WEIGHTS, err));
    return list_copies(job, RT_FLAT_GRADS, err);
}

/* Leaves each old gradient in the new one's place, to be released. */
static void commit(attachment *job)
{
    for (size_t i = 0; i < job->flat->count; i++) {
        const rt_flat_slot *slot = &job->flat->slots[i];
        rt_tensor *grad = job->new_grads[i];
        rt_tensor_rebind(slot->parameter, slot->places[RT_FLAT_WEIGHTS]);
        if (grad) {
            job->new_grads[i] = slot->parameter->attributes.grad;
            slot->parameter->attributes.grad = grad;
        }
    }
}

rt_status rt_flat_attach(rt_flat *flat, const rt_run_opts *run, rt_error *err)
{
    RT_TRY(check_buffers(flat, RT_FLAT_WEIGHTS, err));
    RT_TRY(check_buffers(flat, RT_FLAT_GRADS, err));
    size_t copies = RT_FLAT_SIDES * flat->count;
    rt_tensor **room = rt_alloc(2 * copies + flat->count, sizeof *room, err);
    if (!room)
        return RT_ERR_NOMEM;
    attachment job = {flat, .from = room, .to = room + copies, .new_grads = room + 2 * copies};
    rt_status status = prepare(&job, err);
    if (status == RT_OK)
        status = rt_tensors_copy(job.from, job.to, job.count, run, err);
    if (status == RT_OK)
        commit(&job);
    for (size_t i = 0; i < flat->count; i++)
        rt_tensor_release(job.new_grads[i]);
    free((void *)room);
    return status;
}
