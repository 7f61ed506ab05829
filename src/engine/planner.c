/* The planner: checks what is asked for, and turns it into stretches, transfers and offloads. */
#include "engine/internal.h"

#include "base/pool.h"
#include "base/text.h"

#define DEFAULT_THREADS 8
#define DEFAULT_MEMORY (40 * RT_MIB)
#define LEAST_MEMORY_PER_THREAD (16 * RT_KIB)
#define LARGEST_BAND_MEMORY (24 * RT_MIB)
#define CACHE_LINE 64

static const int64_t zeros[RT_MAX_DIMS];

static rt_status settle_options(rt_plan *plan, const rt_run_opts *given, rt_error *err)
{
    rt_run_opts *opts = &plan->opts;
    RT_TRY(rt_options_read(given, RT_RUN_ALLOW_OVERFLOW | RT_RUN_FIRST_REPLICA, opts, sizeof *opts,
                           err));
    if (!opts->threads) {
        unsigned processors = rt_processor_count();
        opts->threads = RT_MIN(processors, DEFAULT_THREADS);
    }
    opts->memory = opts->memory ? opts->memory : DEFAULT_MEMORY;
    if (opts->memory < LEAST_MEMORY_PER_THREAD)
        return rt_fail(err, RT_ERR_ARG, "--memory must be at least 16KiB");
    opts->threads = RT_MIN(opts->threads, RT_MAX_WORKERS);
    opts->threads = RT_MIN(opts->threads, opts->memory / LEAST_MEMORY_PER_THREAD);

    size_t share = opts->memory / RT_MAX(opts->threads, 1);
    plan->stage_size = RT_MIN(share / 4, RT_TASK_BYTES + 8 * RT_KIB) / CACHE_LINE * CACHE_LINE;
    plan->band_limit = RT_MIN(share - plan->stage_size, LARGEST_BAND_MEMORY);
    return RT_OK;
}

rt_status rt_plan_new(const rt_run_opts *opts, rt_plan **out, rt_error *err)
{
    rt_plan *plan = *out = rt_alloc(1, sizeof *plan, err);
    if (!plan)
        return RT_ERR_NOMEM;
    rt_ledgers_init(&plan->ledgers);
    rt_status status = settle_options(plan, opts, err);
    if (status != RT_OK) {
        rt_plan_free(plan);
        *out = NULL;
    }
    return status;
}

void rt_plan_free(rt_plan *plan)
{
    if (!plan)
        return;
    for (unsigned i = 0; plan->workspaces && !plan->borrows_buffers && i < plan->worker_count; i++)
        free(plan->workspaces[i].stage);
    free(plan->stretches.items);
    free(plan->batch_ends.items);
    free(plan->transfers.items);
    rt_offloads_free(plan);
    rt_ledgers_free(&plan->ledgers);
    rt_arena_free(&plan->arena);
    free(plan);
}

void rt_plan_on_damage(rt_plan *plan, rt_damage_fn report, void *context)
{
    plan->on_damage = report;
    plan->damage_context = context;
}

void rt_plan_keep_all_ledgers(rt_plan *plan)
{
    plan->keeps_all_ledgers = true;
}

const rt_plan_totals *rt_plan_describe(const rt_plan *plan)
{
    return &plan->totals;
}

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
    rt_band_shape(&transfer, (int64_t)(plan->band_limit / RT_MAX(width, 1) - CACHE_LINE), band);

    size_t count = rt_round_up((uint64_t)rt_volume(entry->ndim, band), CACHE_LINE);
    uint64_t bands = 1;
    for (int d = 0; d < entry->ndim; d++)
        bands *= (uint64_t)rt_ceil_div(transfer.extent[d], band[d]);
    transfer.band = rt_arena_share_dims(&plan->arena, entry->ndim, band, err);
    if (!transfer.band)
        return RT_ERR_NOMEM;
    transfer.second_buffer = count * first;
    transfer.scale_buffer = count * (first + rest);
    transfer.tasks_end = plan->band_count + bands;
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

static rt_status close_batch(rt_plan *plan, rt_error *err)
{
    if (plan->open_batch_bytes)
        RT_TRY(rt_list_push(&plan->batch_ends, plan->stretches.count, err));
    plan->open_batch_bytes = 0;
    return RT_OK;
}

/* Cuts `rest` into stretches of at most a task each. */
static rt_status add_stretches(rt_plan *plan, rt_stretch rest, rt_error *err)
{
    size_t from_size = rt_dtype_size(rest.from_dtype), to_size = rt_dtype_size(rest.to_dtype);
    plan->total_bytes += rest.count * from_size;
    plan->totals.bytes_read += rest.count * from_size;
    while (rest.count) {
        rt_stretch stretch = rest;
        if (stretch.count * from_size > RT_TASK_BYTES)
            stretch.count = RT_TASK_BYTES / from_size;
        RT_TRY(rt_list_push(&plan->stretches, stretch, err));
        plan->open_batch_bytes += stretch.count * from_size;
        if (plan->open_batch_bytes >= RT_TASK_BYTES)
            RT_TRY(close_batch(plan, err));
        rest.from = rest.from ? rest.from + stretch.count * from_size : NULL;
        rest.to += stretch.count * to_size;
        rest.count -= stretch.count;
    }
    return RT_OK;
}

static bool is_plain_memory(const rt_view *view)
{
    return view->storage && view->storage->bytes && !view->storage->crc_use && !view->fixups;
}

/* Whether both views fill one range of host memory, in the same order. */
static bool is_one_stretch(int ndim, const int64_t *shape, const rt_view *from, const rt_view *to)
{
    if (!is_plain_memory(to) || (from->storage && !is_plain_memory(from)))
        return false;
    if (!to->strides || rt_is_row_major(ndim, shape, to->strides))
        return !from->storage || !from->strides || rt_is_row_major(ndim, shape, from->strides);
    return rt_is_dense(ndim, shape, to->strides) &&
           (!from->storage || (from->strides && rt_dims_equal(ndim, from->strides, to->strides)));
}

static rt_status view_as_entry(rt_plan *plan, const char *name, int ndim, const int64_t *shape,
                               rt_dtype dtype, const rt_view *view, rt_entry **out, rt_error *err)
{
    RT_TRY(rt_entry_new(&plan->arena, &(rt_label){name}, dtype, ndim, shape, out, err));
    return rt_entry_add_piece(&plan->arena, *out, NULL, NULL, view, RT_NO_RANK, err);
}

rt_status rt_plan_add_copy(rt_plan *plan, const char *name, int ndim, const int64_t *shape,
                           rt_dtype from_dtype, const rt_view *from, rt_dtype to_dtype,
                           const rt_view *to, rt_error *err)
{
    from_dtype = from->storage ? from_dtype : to_dtype;
    if (rt_dtype_is_packed(from_dtype) || rt_dtype_is_packed(to_dtype) ||
        !is_one_stretch(ndim, shape, from, to)) {
        rt_entry *source, *target;
        RT_TRY(view_as_entry(plan, name, ndim, shape, from_dtype, from, &source, err));
        RT_TRY(view_as_entry(plan, name, ndim, shape, to_dtype, to, &target, err));
        return rt_plan_add(plan, source, target, err);
    }
    rt_stretch stretch = {from->storage ? from->storage->bytes + from->offset : NULL,
                          to->storage->bytes + to->offset,
                          (size_t)rt_volume(ndim, shape),
                          from_dtype,
                          to_dtype,
                          name};
    return add_stretches(plan, stretch, err);
}

rt_status rt_plan_add_part(rt_plan *plan, const int64_t *origin, const rt_entry *from,
                           const rt_entry *to, rt_error *err)
{
    size_t added = plan->transfers.count;
    RT_TRY(rt_plan_add_copy(plan, from->label.name, from->ndim, from->shape, from->dtype,
                            &from->pieces->view, to->dtype, &to->pieces->view, err));
    if (added == plan->transfers.count || from->dtype == to->dtype)
        return RT_OK;
    origin = rt_arena_copy(&plan->arena, origin, (size_t)from->ndim, sizeof *origin, err);
    plan->transfers.items[added].origin = origin;
    return origin ? RT_OK : RT_ERR_NOMEM;
}

static rt_status allocate_workspaces(rt_plan *plan, rt_workspace *spaces, size_t size,
                                     rt_error *err)
{
    for (unsigned i = 0; size && i < plan->worker_count; i++) {
        unsigned char *memory = rt_alloc_buffer(size, err);
        if (!memory) {
            while (i--)
                free(spaces[i].stage);
            return RT_ERR_NOMEM;
        }
        spaces[i] =
            (rt_workspace){&plan->ledgers, memory, plan->stage_size, memory + plan->stage_size};
    }
    return RT_OK;
}

static unsigned count_workers(const rt_plan *plan)
{
    /* Waking a thread costs about as much as a task, or a few small bands. */
    uint64_t host_bytes = plan->total_bytes - plan->offloaded_bytes;
    uint64_t worthwhile = RT_MAX(host_bytes / RT_TASK_BYTES, plan->band_count / 16);
    return (unsigned)RT_MAX(RT_MIN(plan->opts.threads, worthwhile), 1);
}

static rt_status borrow_workspaces(rt_plan *plan, const rt_plan *lender, rt_error *err)
{
    plan->borrows_buffers = true;
    plan->workspaces = rt_arena_copy(&plan->arena, lender->workspaces, plan->worker_count,
                                     sizeof *plan->workspaces, err);
    if (!plan->workspaces)
        return RT_ERR_NOMEM;
    for (unsigned i = 0; i < plan->worker_count; i++)
        plan->workspaces[i].ledgers = &plan->ledgers;
    return RT_OK;
}

rt_status rt_plan_finish_with(rt_plan *plan, rt_plan *const *others, size_t count, rt_error *err)
{
    size_t size = 0;
    for (size_t i = 0; i <= count; i++) {
        rt_plan *each = i ? others[i - 1] : plan;
        RT_TRY(close_batch(each, err));
        RT_TRY(rt_offloads_prepare(each, err));
        each->worker_count = count_workers(each);
        plan->worker_count = RT_MAX(plan->worker_count, each->worker_count);
        if (each->band_count)
            size = RT_MAX(size, each->stage_size + each->band_memory);
    }
    rt_workspace *spaces = rt_arena_alloc(&plan->arena, plan->worker_count, sizeof *spaces, err);
    if (!spaces)
        return RT_ERR_NOMEM;
    RT_TRY(allocate_workspaces(plan, spaces, size, err));
    plan->workspaces = spaces;
    plan->totals.memory = size * plan->worker_count + plan->arena.size +
                          plan->transfers.capacity * sizeof(rt_transfer) +
                          plan->stretches.capacity * sizeof(rt_stretch);
    for (size_t i = 0; i < count; i++)
        RT_TRY(borrow_workspaces(others[i], plan, err));
    return RT_OK;
}

rt_status rt_plan_finish(rt_plan *plan, rt_error *err)
{
    return plan->workspaces ? RT_OK : rt_plan_finish_with(plan, NULL, 0, err);
}
