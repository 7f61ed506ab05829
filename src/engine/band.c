/* One band: gathered from its sources, cast once, and scattered to every destination that wants
 * some of it. A side that already holds the band in host memory, in its order, is used in place. */
#include "engine/internal.h"

#include "base/text.h"

#include <string.h>

static bool meets(const rt_operand *operand, size_t index, const rt_box *band, rt_box *part)
{
    const rt_piece *piece = operand->pieces[index];
    return rt_intersect(operand->entry->ndim, piece->start, piece->extent, band->start,
                        band->extent, part);
}

/* Where the operand holds the band as it is, or NULL. */
static unsigned char *in_place(const rt_operand *operand, const rt_box *band)
{
    if (operand->count != 1)
        return NULL;
    const rt_piece *piece = operand->pieces[0];
    const rt_view *view = &piece->view;
    int ndim = operand->entry->ndim;
    if (!rt_view_is_plain_memory(view) || !rt_is_row_major(ndim, band->extent, view->strides))
        return NULL;
    int64_t skipped = rt_index_offset(ndim, band->start, piece->start, view->strides);
    return view->storage->bytes + view->offset +
           skipped * (int64_t)rt_dtype_size(operand->entry->dtype);
}

static bool parts_equal(const rt_entry *entry, const rt_box *part, const rt_box *band,
                        const unsigned char *a, const unsigned char *b)
{
    int ndim = entry->ndim, outer = ndim;
    int64_t size = (int64_t)rt_dtype_size(entry->dtype);
    int64_t strides[RT_MAX_DIMS], index[RT_MAX_DIMS] = {0};
    rt_dense_strides(ndim, band->extent, size, strides);
    for (; outer > 0 && strides[outer - 1] == size; outer--)
        size *= part->extent[outer - 1];

    int64_t first = rt_index_offset(ndim, part->start, band->start, strides);
    do {
        int64_t at = first + rt_index_offset(outer, index, NULL, strides);
        if (memcmp(a + at, b + at, (size_t)size) != 0)
            return false;
    } while (rt_index_next(outer, index, part->extent, NULL));
    return true;
}

static rt_status replicas_differ(const rt_entry *entry, const rt_piece *first,
                                 const rt_piece *replica, rt_error *err)
{
    return rt_fail(err, RT_ERR_CORRUPT,
                   "%s: tensor '%s': replicas differ: this copy is not the same as the one in %s "
                   "(--replicas first takes the lowest rank's)",
                   rt_storage_name(replica->view.storage), entry->label.name,
                   rt_storage_name(first->view.storage));
}

/* `spare` is as large as `elements`, if the operand has replicas. */
static rt_status gather(const rt_workspace *space, const rt_operand *from, const rt_box *band,
                        unsigned char *elements, unsigned char *spare, rt_error *err)
{
    const rt_piece *first = NULL;
    for (size_t i = 0; i < from->count; i++) {
        const rt_piece *piece = from->pieces[i];
        rt_box part;
        if (!meets(from, i, band, &part))
            continue;
        bool is_replica = first && rt_operand_is_replica(from, i);
        RT_TRY(rt_piece_load(space, from->entry, piece, &part, band, is_replica ? spare : elements,
                             err));
        if (!is_replica)
            first = piece;
        else if (!parts_equal(from->entry, &part, band, elements, spare))
            return replicas_differ(from->entry, first, piece, err);
    }
    return RT_OK;
}

static rt_status scatter(const rt_workspace *space, const rt_operand *to, const rt_box *band,
                         const unsigned char *elements, rt_error *err)
{
    for (size_t i = 0; i < to->count; i++) {
        rt_box part;
        if (meets(to, i, band, &part))
            RT_TRY(rt_piece_store(space, to->entry, to->pieces[i], &part, band, elements, err));
    }
    return RT_OK;
}

/* Finds the first element that overflows, and its value. */
static int64_t find_overflow(rt_dtype from, rt_dtype to, const unsigned char *elements,
                             size_t count, double *value)
{
    size_t size = rt_dtype_size(from), at = 0;
    unsigned char result[16];
    while (at + 1 < count && !rt_cast(from, elements + at * size, to, result, 1))
        at++;
    if (from == RT_F64)
        memcpy(value, elements + at * size, size);
    else
        rt_cast(from, elements + at * size, RT_F64, value, 1);
    return (int64_t)at;
}

/* The message lacks the tensor. */
static void describe_overflow(double value, rt_dtype to, rt_error *err)
{
    rt_error_set(
        err, RT_ERR_OVERFLOW,
        "the value %.9g overflows %s; leave the tensor as it is with --keep-dtype, or pass "
        "--allow-overflow",
        value, rt_dtype_name(to));
}

static rt_status band_overflowed(const rt_transfer *transfer, const rt_box *band, int64_t at,
                                 double value, rt_error *err)
{
    const rt_operand *from = &transfer->from;
    int ndim = from->entry->ndim;
    describe_overflow(value, transfer->to.entry->dtype, err);

    rt_box element = {0}, part;
    for (int d = ndim - 1; d >= 0; d--) {
        element.start[d] = band->start[d] + at % band->extent[d];
        element.extent[d] = 1;
        at /= band->extent[d];
    }
    size_t holder = 0;
    while (holder + 1 < from->count && !meets(from, holder, &element, &part))
        holder++;
    for (int d = 0; transfer->origin && d < ndim; d++)
        element.start[d] += transfer->origin[d];
    rt_error_prefix(err, "%s: tensor '%s': at index %s, ",
                    rt_storage_name(from->pieces[holder]->view.storage), from->entry->label.name,
                    rt_show_dims(ndim, element.start).text);
    return RT_ERR_OVERFLOW;
}

static rt_status cast_band(const rt_plan *plan, const rt_transfer *transfer, const rt_box *band,
                           size_t count, const unsigned char *elements, unsigned char *cast,
                           rt_error *err)
{
    rt_dtype from = transfer->from.entry->dtype, to = transfer->to.entry->dtype;
    if (!rt_cast(from, elements, to, cast, count) || plan->opts.flags & RT_RUN_ALLOW_OVERFLOW)
        return RT_OK;
    double value;
    int64_t at = find_overflow(from, to, elements, count, &value);
    return band_overflowed(transfer, band, at, value, err);
}

static rt_status dequantise_band(const rt_plan *plan, const rt_workspace *space,
                                 const rt_transfer *transfer, const rt_box *band,
                                 const unsigned char *elements, unsigned char *cast, rt_error *err)
{
    const rt_entry *weight = transfer->from.entry;
    rt_dtype scale_dtype = weight->scale->dtype, to = transfer->to.entry->dtype;
    float *scales = (float *)(void *)(space->bands + transfer->scale_buffer);
    unsigned char *stored = scale_dtype == RT_F32
                                ? (unsigned char *)scales
                                : (unsigned char *)(scales + transfer->scale_room);
    rt_scaled_band scaled = {weight, band, elements, .scales = scales};
    rt_scales_box(weight, band->start, band->extent, &scaled.scale_box);
    RT_TRY(gather(space, &transfer->scales, &scaled.scale_box, stored,
                  stored + transfer->scale_room * rt_dtype_size(scale_dtype), err));
    if (scale_dtype != RT_F32)
        rt_cast(scale_dtype, stored, RT_F32, scales,
                (size_t)rt_volume(weight->ndim, scaled.scale_box.extent));
    if (!rt_band_dequantise(&scaled, to, cast) || plan->opts.flags & RT_RUN_ALLOW_OVERFLOW)
        return RT_OK;
    double value;
    int64_t at = rt_band_find_scaled_overflow(&scaled, to, &value);
    return band_overflowed(transfer, band, at, value, err);
}

static rt_status move_band(const rt_plan *plan, const rt_workspace *space,
                           const rt_transfer *transfer, const rt_box *band, size_t count,
                           rt_error *err)
{
    unsigned char *second = space->bands + transfer->second_buffer;
    unsigned char *target = in_place(&transfer->to, band);
    unsigned char *elements = in_place(&transfer->from, band);
    if (!elements) {
        elements = target && !transfer->casts ? target : space->bands;
        RT_TRY(gather(space, &transfer->from, band, elements, second, err));
    }
    if (transfer->casts) {
        unsigned char *cast = target ? target : second;
        RT_TRY(transfer->scales.entry
                   ? dequantise_band(plan, space, transfer, band, elements, cast, err)
                   : cast_band(plan, transfer, band, count, elements, cast, err));
        elements = cast;
    }
    return elements == target ? RT_OK : scatter(space, &transfer->to, band, elements, err);
}

static rt_status visit_band(const rt_workspace *space, const rt_transfer *transfer,
                            const rt_box *band, size_t count, rt_error *err)
{
    unsigned char *a = space->bands, *b = a + transfer->second_buffer;
    RT_TRY(gather(space, &transfer->from, band, a, b, err));
    if (!transfer->visit)
        return RT_OK;
    RT_TRY(gather(space, &transfer->to, band, b, b + transfer->second_buffer, err));
    transfer->visit(transfer->context, transfer->from.entry->dtype, a, transfer->to.entry->dtype, b,
                    count);
    return RT_OK;
}

rt_status rt_band_run(const rt_plan *plan, const rt_workspace *space, const rt_transfer *transfer,
                      uint64_t index, uint64_t *bytes, rt_error *err)
{
    const rt_entry *entry = transfer->from.entry;
    rt_box band = {0};
    for (int d = entry->ndim - 1; d >= 0; d--) {
        uint64_t across = (uint64_t)rt_ceil_div(transfer->extent[d], transfer->band[d]);
        int64_t skipped = (int64_t)(index % across) * transfer->band[d];
        band.start[d] = transfer->start[d] + skipped;
        band.extent[d] = RT_MIN(transfer->band[d], transfer->extent[d] - skipped);
        index /= across;
    }
    size_t count = (size_t)rt_volume(entry->ndim, band.extent);
    *bytes += count * rt_dtype_size(entry->dtype);
    return transfer->is_visit ? visit_band(space, transfer, &band, count, err)
                              : move_band(plan, space, transfer, &band, count, err);
}

rt_status rt_stretch_run(const rt_plan *plan, const rt_stretch *stretch, uint64_t *bytes,
                         rt_error *err)
{
    rt_dtype from = stretch->from_dtype, to = stretch->to_dtype;
    size_t size = stretch->count * rt_dtype_size(from);
    *bytes += size;
    if (from == to) {
        if (stretch->from)
            memcpy(stretch->to, stretch->from, size);
        else
            memset(stretch->to, 0, size);
        return RT_OK;
    }
    if (!rt_cast(from, stretch->from, to, stretch->to, stretch->count) ||
        plan->opts.flags & RT_RUN_ALLOW_OVERFLOW)
        return RT_OK;
    double value;
    find_overflow(from, to, stretch->from, stretch->count, &value);
    describe_overflow(value, to, err);
    rt_error_prefix(err, "tensor '%s': ", stretch->name);
    return RT_ERR_OVERFLOW;
}
