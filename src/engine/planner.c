/* The planner: proves a pair of entries, and turns it into transfers or offloads. */
#include "engine/internal.h"

#include "base/text.h"

static const int64_t zeros[RT_MAX_DIMS];

static bool has_replicas(const rt_operand *operand)
{
    for (size_t i = 1; i < operand->count; i++) {
        if (rt_operand_is_replica(operand, i))
            return true;
    }
    return false;
}

static rt_status new_source(rt_plan *plan, const rt_entry *entry, rt_operand *out, rt_error *err)
{
    RT_TRY(rt_operand_new(&plan->arena, entry, out, err));
    RT_TRY(rt_operand_prove_cover(out, err));
    if (plan->opts.flags & RT_RUN_FIRST_REPLICA) {
        size_t kept = 0;
        for (size_t i = 0; i < out->count; i++) {
            if (!rt_operand_is_replica(out, i))
                out->pieces[kept++] = out->pieces[i];
        }
        out->count = kept;
    }
    return RT_OK;
}

/* Whether a band that holds these `bytes` of the piece gets all of its storage in one read. Such a
 * checksum needs no ledger, which matters where there are millions. */
static bool is_read_at_once(const rt_plan *plan, const rt_entry *entry, const rt_piece *piece,
                            uint64_t bytes)
{
    const rt_storage *storage = piece->view.storage;
    return bytes == storage->size && bytes == storage->piece_bytes && bytes <= plan->stage_size &&
           rt_is_row_major(entry->ndim, piece->extent, piece->view.strides);
}

/* Opens ledgers for the source pieces that a box touches, and counts the bytes that are read. */
static rt_status account(rt_plan *plan, const int64_t *start, const int64_t *extent,
                         const rt_operand *operand, bool may_skip_ledgers, rt_error *err)
{
    for (size_t i = 0; i < operand->count; i++) {
        const rt_entry *entry = operand->entry;
        const rt_piece *piece = operand->pieces[i];
        rt_box part;
        if (!piece->view.storage ||
            !rt_intersect(entry->ndim, piece->start, piece->extent, start, extent, &part))
            continue;
        uint64_t bytes =
            rt_dtype_bytes(entry->dtype, (uint64_t)rt_volume(entry->ndim, part.extent));
        plan->totals.bytes_read += bytes;
        if (!may_skip_ledgers || !is_read_at_once(plan, entry, piece, bytes))
            RT_TRY(rt_ledgers_expect(&plan->ledgers, &plan->arena, piece->view.storage,
                                     entry->label.name, bytes, err));
    }
    return RT_OK;
}

/* The bytes that each element of a band takes in the first buffer, and after it. */
static void buffer_widths(const rt_transfer *transfer, size_t *first, size_t *rest)
{
    size_t from = rt_dtype_size(transfer->from.entry->dtype);
    size_t to = transfer->to.entry ? rt_dtype_size(transfer->to.entry->dtype) : 0;
    if (transfer->visit) {
        *first = RT_MAX(from, to);
        *rest = *first * (1 + has_replicas(&transfer->to));
        return;
    }
    *first = from;
    *rest = has_replicas(&transfer->from) ? from : 0;
    if (transfer->casts)
        *rest = RT_MAX(*rest, to);
}

/* The bytes that each scale takes in a worker's memory. An element never needs more than one. */
static size_t scale_width(const rt_transfer *transfer)
{
    const rt_entry *scales = transfer->scales.entry;
    return scales ? sizeof(float) + 2 * rt_dtype_size(scales->dtype) : 0;
}

static rt_status plan_scales(rt_plan *plan, rt_transfer *transfer, rt_error *err)
{
    const rt_entry *weight = transfer->from.entry;
    rt_box box;
    rt_scales_box(weight, transfer->start, transfer->extent, &box);
    transfer->scale_room = (size_t)rt_scales_per_band(weight, transfer->band);
    return account(plan, box.start, box.extent, &transfer->scales, false, err);
}

static rt_status add_transfer(rt_plan *plan, rt_transfer transfer, rt_error *err)
{
    const rt_entry *entry = transfer.from.entry;
    int64_t band[RT_MAX_DIMS];
    size_t first, rest;
    buffer_widths(&transfer, &first, &rest);
    size_t width = first + rest + scale_width(&transfer);
    rt_band_shape(&transfer, (int64_t)(plan->band_limit / RT_MAX(width, 1) - RT_LINE_BYTES), band);

    size_t count = rt_round_up((uint64_t)rt_volume(entry->ndim, band), RT_LINE_BYTES);
    uint64_t bands = 1;
    for (int d = 0; d < entry->ndim; d++)
        bands *= (uint64_t)rt_ceil_div(transfer.extent[d], band[d]);
    transfer.band = rt_arena_share_dims(&plan->arena, entry->ndim, band, err);
    if (!transfer.band)
        return RT_ERR_NOMEM;
    transfer.second_buffer = count * first;
    transfer.scale_buffer = count * (first + rest);
    transfer.bands_end = plan->band_count + bands;
    /* A visit carries on after damage, and needs ledgers for the pieces that it then skips. */
    bool may_skip_ledgers = bands == 1 && !transfer.is_visit && !plan->keeps_all_ledgers;
    RT_TRY(account(plan, transfer.start, transfer.extent, &transfer.from, may_skip_ledgers, err));
    if (transfer.is_visit)
        RT_TRY(account(plan, transfer.start, transfer.extent, &transfer.to, false, err));
    if (transfer.scales.entry)
        RT_TRY(plan_scales(plan, &transfer, err));
    RT_TRY(rt_list_push(&plan->transfers, transfer, err));

    plan->band_count += bands;
    size_t memory = transfer.scale_buffer + transfer.scale_room * scale_width(&transfer);
    plan->band_memory = RT_MAX(plan->band_memory, memory);
    plan->total_bytes +=
        rt_dtype_bytes(entry->dtype, (uint64_t)rt_volume(entry->ndim, transfer.extent));
    return RT_OK;
}

/* Widens the box by a piece that continues its rows, so that both are read in the same calls.
 * A piece in host memory stays alone, to be filled in place. */
static bool join_rows(int ndim, const int64_t *start, int64_t *extent, const rt_piece *piece)
{
    int last = ndim - 1;
    if (last < 1 || !piece->view.storage || piece->view.storage->bytes ||
        piece->start[last] != start[last] + extent[last] ||
        !rt_dims_equal(last, piece->start, start) || !rt_dims_equal(last, piece->extent, extent))
        return false;
    extent[last] += piece->extent[last];
    return true;
}

/* A destination that wants only some boxes gets a transfer for each, so that nothing else is read.
 */
static rt_status add_each_box(rt_plan *plan, rt_transfer transfer, rt_error *err)
{
    const rt_operand all = transfer.to;
    int ndim = all.entry->ndim;
    for (size_t first = 0, end = 0; first < all.count; first = end) {
        const rt_piece *piece = all.pieces[first];
        int64_t *extent =
            rt_arena_copy(&plan->arena, piece->extent, (size_t)ndim, sizeof *extent, err);
        if (!extent)
            return RT_ERR_NOMEM;
        do
            end++;
        while (end < all.count && (rt_operand_is_replica(&all, end) ||
                                   join_rows(ndim, piece->start, extent, all.pieces[end])));
        transfer.to = (rt_operand){all.entry, all.pieces + first, end - first};
        transfer.start = piece->start;
        transfer.extent = extent;
        RT_TRY(add_transfer(plan, transfer, err));
    }
    return RT_OK;
}

/* Checks that two tensors can be paired, and describes packed ones as bytes. `*b` may be NULL. */
static rt_status pair_up(rt_plan *plan, const rt_entry **a, const rt_entry **b, rt_error *err)
{
    const rt_entry *first = *a, *second = *b ? *b : *a;
    if (!rt_entries_agree_in_shape(first, second))
        return rt_fail(err, RT_ERR_ARG, "tensor '%s': shape %s is not %s", first->label.name,
                       rt_show_dims(first->ndim, first->shape).text,
                       rt_show_dims(second->ndim, second->shape).text);
    if (!rt_dtype_is_packed(first->dtype) && !rt_dtype_is_packed(second->dtype))
        return RT_OK;
    if (first->dtype != second->dtype)
        return rt_fail(err, RT_ERR_UNSUPPORTED, "tensor '%s': cannot cast %s to %s",
                       first->label.name, rt_dtype_name(first->dtype),
                       rt_dtype_name(second->dtype));
    return rt_entry_bytes(first) ? rt_entries_as_bytes(&plan->arena, a, b, err) : RT_OK;
}

static rt_status add_scales(rt_plan *plan, const rt_entry *from, rt_dtype to, rt_operand *out,
                            rt_error *err)
{
    if (!rt_dtype_is_float(to) || rt_dtype_bits(to) <= 8)
        return rt_fail(err, RT_ERR_UNSUPPORTED, "tensor '%s': cannot dequantise to %s",
                       from->label.name, rt_dtype_name(to));
    return new_source(plan, from->scale, out, err);
}

rt_status rt_plan_add(rt_plan *plan, const rt_entry *from, const rt_entry *to, rt_error *err)
{
    RT_TRY(pair_up(plan, &from, &to, err));
    if (!rt_entry_bytes(from))
        return RT_OK;
    rt_transfer transfer = {
        .casts = from->dtype != to->dtype, .start = zeros, .extent = from->shape};
    RT_TRY(new_source(plan, from, &transfer.from, err));
    if (from->scale)
        RT_TRY(add_scales(plan, from, to->dtype, &transfer.scales, err));
    RT_TRY(rt_operand_new(&plan->arena, to, &transfer.to, err));
    bool offloaded;
    RT_TRY(rt_offload_try(plan, &transfer, &offloaded, err));
    if (offloaded)
        return RT_OK;
    bool wants_all = rt_operand_prove_cover(&transfer.to, NULL) == RT_OK;
    return wants_all ? add_transfer(plan, transfer, err) : add_each_box(plan, transfer, err);
}

rt_status rt_plan_add_visit(rt_plan *plan, const rt_entry *a, const rt_entry *b,
                            rt_band_visitor visit, void *context, rt_error *err)
{
    RT_TRY(pair_up(plan, &a, &b, err));
    if (!rt_entry_bytes(a))
        return RT_OK;
    rt_transfer transfer = {
        .is_visit = true, .visit = visit, .context = context, .start = zeros, .extent = a->shape};
    RT_TRY(new_source(plan, a, &transfer.from, err));
    if (b)
        RT_TRY(new_source(plan, b, &transfer.to, err));
    return add_transfer(plan, transfer, err);
}
