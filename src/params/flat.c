/* Lays parameters out in flat buffers. flat_attach.c moves them in. */
#include "params/flat.h"

#include "base/numbers.h"
#include "params/batch.h"
#include "params/sharing.h"

#include <inttypes.h>

void rt_flat_free(rt_flat *flat)
{
    if (!flat)
        return;
    for (size_t i = 0; i < flat->count; i++) {
        rt_tensor_release(flat->slots[i].parameter);
        rt_tensor_release(flat->slots[i].places[RT_FLAT_WEIGHTS]);
        rt_tensor_release(flat->slots[i].places[RT_FLAT_GRADS]);
    }
    for (size_t i = 0; i < flat->groups.count; i++) {
        rt_tensor_release(flat->groups.items[i].buffers[RT_FLAT_WEIGHTS]);
        rt_tensor_release(flat->groups.items[i].buffers[RT_FLAT_GRADS]);
    }
    free(flat->slots);
    free(flat->groups.items);
    free(flat);
}

static rt_status too_long(rt_error *err)
{
    return rt_fail(err, RT_ERR_ARG, "the flat buffer would have too many elements");
}

/* Gives the slot the next range of its parameter's group. */
static rt_status take_range(rt_flat *flat, rt_flat_slot *slot, rt_error *err)
{
    rt_flat_group wanted = {rt_tensor_dtype(slot->parameter), rt_tensor_device(slot->parameter)};
    for (slot->group = 0; slot->group < flat->groups.count; slot->group++) {
        const rt_flat_group *group = &flat->groups.items[slot->group];
        if (group->dtype == wanted.dtype && group->device == wanted.device)
            break;
    }
    if (slot->group == flat->groups.count)
        RT_TRY(rt_list_push(&flat->groups, wanted, err));
    int64_t *used = &flat->groups.items[slot->group].used;
    slot->offset = *used;
    return rt_add_overflows(*used, rt_tensor_element_count(slot->parameter), used) ? too_long(err)
                                                                                   : RT_OK;
}

/* The last of some tied slots records their range, which is taken when the first is met. */
static rt_status assign_ranges(rt_flat *flat, rt_tensor *const *parameters, size_t *last,
                               rt_error *err)
{
    RT_TRY(rt_tensors_find_ties(parameters, NULL, flat->count, last, err));
    for (size_t i = 0; i < flat->count; i++) {
        rt_flat_slot *slot = &flat->slots[i], *record = &flat->slots[last[i]];
        if (!record->parameter) {
            record->parameter = rt_tensor_retain(parameters[last[i]]);
            RT_TRY(take_range(flat, record, err));
        }
        if (slot != record)
            *slot = (rt_flat_slot){rt_tensor_retain(parameters[i]), record->group, record->offset};
        slot->last_tied = last[i];
    }
    return RT_OK;
}

static rt_status new_buffer(const rt_flat_group *group, const rt_run_opts *run, rt_tensor **out,
                            rt_error *err)
{
    int64_t padding = group->length - group->used;
    RT_TRY(rt_tensor_empty(group->dtype, 1, &group->length, group->device, out, err));
    if (!padding)
        return RT_OK;
    rt_tensor *tail, *zeros = NULL;
    RT_TRY(rt_tensor_view(*out, group->used, 1, &padding, NULL, &tail, err));
    rt_status status = rt_tensors_copy(&zeros, &tail, 1, run, err);
    rt_tensor_release(tail);
    return status;
}

static rt_status allocate_group(rt_flat_group *group, const rt_flat_opts *opts, rt_error *err)
{
    int64_t chunk = RT_MAX(opts->chunk, 1);
    rt_tensor **weights = &group->buffers[RT_FLAT_WEIGHTS],
              **grads = &group->buffers[RT_FLAT_GRADS];
    if (rt_mul_overflows(rt_ceil_div(group->used, chunk), chunk, &group->length))
        return too_long(err);
    RT_TRY(new_buffer(group, opts->run, weights, err));
    if (opts->flags & RT_FLAT_NO_GRADS || !rt_dtype_can_require_grad(group->dtype))
        return RT_OK;
    RT_TRY(new_buffer(group, opts->run, grads, err));
    return rt_tensor_set_grad(*weights, *grads, err);
}

static rt_status make_places(const rt_flat *flat, rt_flat_slot *slot, rt_error *err)
{
    const rt_elements *like = &slot->parameter->elements;
    int64_t strides[RT_MAX_DIMS];
    rt_tensor_packed_strides(slot->parameter, strides);
    for (int side = 0; side < RT_FLAT_SIDES; side++) {
        rt_tensor *buffer = flat->groups.items[slot->group].buffers[side];
        if (buffer)
            RT_TRY(rt_tensor_view(buffer, slot->offset, like->ndim, like->shape, strides,
                                  &slot->places[side], err));
    }
    return RT_OK;
}

static rt_status flatten(rt_flat *flat, rt_tensor *const *parameters, size_t count,
                         const rt_flat_opts *opts, rt_error *err)
{
    flat->slots = rt_alloc(count, sizeof *flat->slots, err);
    size_t *last = flat->slots ? rt_alloc(count, sizeof *last, err) : NULL;
    if (!last)
        return RT_ERR_NOMEM;
    flat->count = count;
    rt_status status = assign_ranges(flat, parameters, last, err);
    free(last);
    RT_TRY(status);
    for (size_t i = 0; i < flat->groups.count; i++)
        RT_TRY(allocate_group(&flat->groups.items[i], opts, err));
    for (size_t i = 0; i < count; i++)
        RT_TRY(make_places(flat, &flat->slots[i], err));
    return rt_flat_attach(flat, opts->run, err);
}

rt_status rt_flat_new(rt_tensor *const *parameters, size_t count, const rt_flat_opts *opts,
                      rt_flat **out, rt_error *err)
{
    RT_TRY(rt_clear_output(out, err));
    rt_flat_opts options;
    RT_TRY(rt_options_read(opts, RT_FLAT_NO_GRADS, &options, sizeof options, err));
    if (options.chunk < 0)
        return rt_fail(err, RT_ERR_ARG, "chunk %" PRId64 " is negative", options.chunk);
    if (!count)
        return rt_fail(err, RT_ERR_ARG, "a flat buffer needs at least one tensor");
    RT_TRY(rt_tensors_check_given(parameters, count, err));

    rt_flat *flat = rt_alloc(1, sizeof *flat, err);
    rt_status status = flat ? flatten(flat, parameters, count, &options, err) : RT_ERR_NOMEM;
    if (status == RT_OK)
        *out = flat;
    else
        rt_flat_free(flat);
    return status;
}

size_t rt_flat_group_count(const rt_flat *flat)
{
    return flat->groups.count;
}

rt_tensor *rt_flat_buffer(const rt_flat *flat, size_t group)
{
    return group < flat->groups.count ? flat->groups.items[group].buffers[RT_FLAT_WEIGHTS] : NULL;
}

bool rt_flat_locate(const rt_flat *flat, size_t index, size_t *group, int64_t *offset)
{
    if (index >= flat->count)
        return false;
    *group = flat->slots[index].group;
    *offset = flat->slots[index].offset;
    return true;
}

rt_status rt_flat_part_range(const rt_flat *flat, size_t group, int rank, int rank_count,
                             int64_t *first, int64_t *length, rt_error *err)
{
    if (!flat || group >= flat->groups.count)
        return rt_fail(err, RT_ERR_ARG, "the flat buffer has no group %zu", group);
    if (rank < 0 || rank >= rank_count)
        return rt_fail(err, RT_ERR_ARG, "there is no rank %d of %d", rank, rank_count);
    int64_t whole = flat->groups.items[group].length;
    if (whole % rank_count)
        return rt_fail(err, RT_ERR_ARG,
                       "a flat buffer of %" PRId64 " elements has no %d equal parts; flatten with "
                       "a chunk that is a multiple of %d",
                       whole, rank_count, rank_count);
    *length = whole / rank_count;
    *first = rank * *length;
    return RT_OK;
}

rt_status rt_flat_part(const rt_flat *flat, size_t group, int rank, int rank_count, rt_tensor **out,
                       rt_error *err)
{
    RT_TRY(rt_clear_output(out, err));
    int64_t first, length;
    RT_TRY(rt_flat_part_range(flat, group, rank, rank_count, &first, &length, err));
    rt_tensor *const *buffers = flat->groups.items[group].buffers;
    RT_TRY(rt_tensor_view(buffers[RT_FLAT_WEIGHTS], first, 1, &length, NULL, out, err));
    if (!buffers[RT_FLAT_GRADS])
        return RT_OK;
    rt_status status = rt_tensor_view(buffers[RT_FLAT_GRADS], first, 1, &length, NULL,
                                      &(*out)->attributes.grad, err);
    if (status != RT_OK) {
        rt_tensor_release(*out);
        *out = NULL;
    }
    return status;
}
