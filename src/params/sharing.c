/* Tensors are sorted by address, so that each is compared only with those that start inside it. */
#include "params/sharing.h"

#include "base/numbers.h"

typedef struct occupant {
    const rt_tensor *tensor; /* NULL once another stands for it. */
    uintptr_t space;         /* Addresses compare only within one. */
    rt_address_span span;
    size_t index;
    bool is_source;
} occupant;

/* Among equals, the last of the list comes first. */
static int by_address(const void *one, const void *other)
{
    const occupant *a = one, *b = other;
    if (a->space != b->space)
        return RT_ORDER(a->space, b->space);
    if (a->span.first != b->span.first)
        return RT_ORDER(a->span.first, b->span.first);
    return RT_ORDER(b->index, a->index);
}

static size_t add_occupant(occupant *all, size_t count, const rt_tensor *tensor, size_t index,
                           bool is_source)
{
    const rt_block *block = tensor->elements.block;
    uintptr_t space = block->address ? (uintptr_t)block->device : (uintptr_t)block;
    all[count] = (occupant){tensor, space, rt_tensor_span(tensor), index, is_source};
    return count + (all[count].span.end > all[count].span.first);
}

static rt_status clash(const occupant *a, const occupant *b, rt_error *err)
{
    const occupant *first = a->index < b->index ? a : b, *second = first == a ? b : a;
    return rt_fail(err, RT_ERR_ARG, "tensors '%s' (item %zu) and '%s' (item %zu) %s",
                   rt_tensor_label(first->tensor), first->index, rt_tensor_label(second->tensor),
                   second->index,
                   a->is_source || b->is_source ? "overlap, and one is read while one is written"
                                                : "overlap in part, so they cannot both be kept");
}

static rt_status compare(const occupant *a, occupant *b, size_t *last, rt_error *err)
{
    if (a->is_source == b->is_source && rt_tensors_are_tied(a->tensor, b->tensor)) {
        if (!b->is_source)
            last[b->index] = a->index;
        b->tensor = NULL;
        return RT_OK;
    }
    if ((a->is_source && b->is_source) || !rt_tensors_overlap(a->tensor, b->tensor))
        return RT_OK;
    return clash(a, b, err);
}

static rt_status sweep(occupant *all, size_t count, size_t *last, rt_error *err)
{
    qsort(all, count, sizeof *all, by_address);
    const occupant *end = all + count;
    for (occupant *a = all; a < end; a++) {
        for (occupant *b = a + 1;
             a->tensor && b < end && b->space == a->space && b->span.first < a->span.end; b++) {
            if (b->tensor)
                RT_TRY(compare(a, b, last, err));
        }
    }
    return RT_OK;
}

rt_status rt_tensors_find_ties(rt_tensor *const *tensors, rt_tensor *const *sources, size_t count,
                               size_t *last, rt_error *err)
{
    occupant *all = rt_alloc(count, (sources ? 2 : 1) * sizeof *all, err);
    if (!all)
        return RT_ERR_NOMEM;
    size_t listed = 0;
    for (size_t i = 0; i < count; i++) {
        last[i] = i;
        listed = add_occupant(all, listed, tensors[i], i, false);
        if (sources && sources[i] && !rt_tensors_coincide(sources[i], tensors[i]))
            listed = add_occupant(all, listed, sources[i], i, true);
    }
    rt_status status = sweep(all, listed, last, err);
    free(all);
    return status;
}

rt_status rt_tensors_check_given(rt_tensor *const *tensors, size_t count, rt_error *err)
{
    for (size_t i = 0; i < count; i++) {
        if (!tensors || !tensors[i])
            return rt_fail(err, RT_ERR_ARG, "item %zu of the list is NULL, not a tensor", i);
    }
    return RT_OK;
}
