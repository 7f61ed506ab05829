#include "layout/range.h"

#include "base/text.h"

bool rt_is_order(int ndim, const int64_t *order)
{
    unsigned seen = 0;
    for (int d = 0; d < ndim; d++)
        seen |= order[d] >= 0 && order[d] < ndim ? 1u << order[d] : 0;
    return seen == (1u << ndim) - 1;
}

/* Adds a piece whose dimensions are in the range's order. */
static rt_status add_reordered(rt_arena *arena, rt_entry *entry, const rt_range *range,
                               const rt_piece *piece, rt_error *err)
{
    rt_box box;
    int64_t strides[RT_MAX_DIMS];
    for (int i = 0; i < entry->ndim; i++) {
        box.start[range->order[i]] = piece->start[i];
        box.extent[range->order[i]] = piece->extent[i];
        strides[range->order[i]] = piece->view.strides[i];
    }
    rt_view view = piece->view;
    view.strides = strides;
    return rt_entry_add_piece(arena, entry, box.start, box.extent, &view, piece->rank, err);
}

rt_status rt_entry_add_ranged(rt_arena *arena, rt_entry *entry, const rt_range *range,
                              const rt_entry *local, int rank, rt_error *err)
{
    if (local->ndim != 1 || local->dtype != entry->dtype)
        return rt_fail(err, RT_ERR_FORMAT, "tensor '%s': %s %s is no range of a tensor of %s",
                       entry->label.name, rt_dtype_name(local->dtype),
                       rt_show_dims(local->ndim, local->shape).text, rt_dtype_name(entry->dtype));
    if (!local->piece_count)
        return RT_OK;

    int64_t shape[RT_MAX_DIMS];
    for (int i = 0; i < entry->ndim; i++)
        shape[i] = entry->shape[range->order[i]];
    rt_arena scratch = {0};
    rt_entry stored = {
        .label = entry->label, .dtype = entry->dtype, .ndim = entry->ndim, .shape = shape};
    rt_status status = rt_entry_add_range(&scratch, &stored, range->first, local->shape[0],
                                          &local->pieces[0].view, rank, err);
    for (size_t i = 0; status == RT_OK && i < stored.piece_count; i++)
        status = add_reordered(arena, entry, range, &stored.pieces[i], err);
    rt_arena_free(&scratch);
    return status;
}
