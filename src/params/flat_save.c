/* Describes one rank's part of flat buffers as a catalog of ranges, for the converter to write. */
#include "params/flat.h"

#include "base/numbers.h"
#include "jobs/convert.h"

#include <string.h>

typedef struct saving {
    const rt_flat *flat;
    rt_flat_save_opts opts;
    rt_catalog *catalog;
    rt_range *ranges;
    rt_rank_part part;
} saving;

/* Dimensions of size one have no say, so a row-major tensor's order is always the plain one. */
static void find_order(const rt_elements *place, int64_t *order)
{
    int by_stride[RT_MAX_DIMS];
    bool is_plain = !rt_volume(place->ndim, place->shape) ||
                    rt_is_row_major(place->ndim, place->shape, place->strides);
    rt_stride_order(place->ndim, place->strides, by_stride);
    for (int d = 0; d < place->ndim; d++)
        order[d] = is_plain ? d : by_stride[d];
}

/* The set's id covers all that the ranks must agree on, and nothing in which they differ. */
static void add_to_set(uint64_t *set, const char *name, const rt_flat_slot *slot,
                       const rt_range *range, int64_t part_length)
{
    int64_t facts[] = {rt_tensor_dtype(slot->parameter), range->ndim, slot->offset, part_length};
    size_t dims_size = (size_t)range->ndim * sizeof(int64_t);
    *set = rt_hash(*set, name, strlen(name) + 1);
    *set = rt_hash(*set, facts, sizeof facts);
    *set = rt_hash(*set, range->shape, dims_size);
    *set = rt_hash(*set, range->order, dims_size);
}

static rt_status add_slot(saving *job, const rt_flat_slot *slot, const char *name, rt_error *err)
{
    rt_catalog *catalog = job->catalog;
    const rt_elements *place = &slot->places[RT_FLAT_WEIGHTS]->elements;
    int64_t *order = rt_arena_alloc(&catalog->arena, (size_t)place->ndim, sizeof *order, err);
    if (!order)
        return RT_ERR_NOMEM;
    find_order(place, order);

    int64_t part_start, part_length, count = rt_volume(place->ndim, place->shape);
    RT_TRY(rt_flat_part_range(job->flat, slot->group, job->part.rank, job->part.rank_count,
                              &part_start, &part_length, err));
    int64_t first = RT_MIN(RT_MAX(part_start - slot->offset, 0), count);
    int64_t end = RT_MIN(RT_MAX(part_start + part_length - slot->offset, 0), count);
    int64_t length = end - first;
    if (length && first * rt_dtype_bits(place->dtype) % 8)
        return rt_fail(err, RT_ERR_UNSUPPORTED, "tensor '%s': a part starts inside a byte of %s",
                       name, rt_dtype_name(place->dtype));

    rt_range *range = &job->ranges[catalog->entries.count];
    *range = (rt_range){place->ndim, place->shape, order, first};
    add_to_set(&job->part.set, name, slot, range, part_length);

    rt_entry *entry;
    rt_view view = {&place->block->storage,
                    place->offset + rt_dtype_bytes(place->dtype, (uint64_t)first)};
    RT_TRY(rt_catalog_add(catalog, &(rt_label){name}, place->dtype, 1, &length, &entry, err));
    return rt_entry_add_piece(&catalog->arena, entry, NULL, NULL, &view, RT_NO_RANK, err);
}

/* A parameter that is listed twice under one name is saved once. */
static rt_status add_slots(saving *job, rt_map *saved, rt_error *err)
{
    for (size_t i = 0; i < job->flat->count; i++) {
        rt_tensor *parameter = job->flat->slots[i].parameter;
        const char *name = job->opts.names ? job->opts.names[i] : rt_tensor_name(parameter);
        if (!name)
            return rt_fail(err, RT_ERR_ARG, "item %zu has no name to be saved under", i);
        if (rt_tensor_is_meta(parameter))
            return rt_fail(err, RT_ERR_ARG, "tensor '%s' is on meta, and has no values to save",
                           name);
        const rt_tensor *namesake = rt_map_get(saved, name);
        if (namesake && !rt_tensors_coincide(namesake, parameter))
            return rt_fail(err, RT_ERR_ARG, "item %zu: another parameter is named '%s' too", i,
                           name);
        RT_TRY(rt_map_put(saved, name, parameter, err));
        if (!namesake)
            RT_TRY(add_slot(job, &job->flat->slots[i], name, err));
    }
    return RT_OK;
}

static rt_status save(saving *job, const char *folder, rt_error *err)
{
    job->part.ranges = job->ranges =
        rt_arena_alloc(&job->catalog->arena, job->flat->count, sizeof *job->ranges, err);
    if (!job->ranges)
        return RT_ERR_NOMEM;
    rt_map saved = {0};
    rt_status status = add_slots(job, &saved, err);
    rt_map_free(&saved);
    RT_TRY(status);
    return rt_convert_part(job->catalog, &job->part, folder, job->opts.flags, job->opts.run, err);
}

rt_status rt_flat_save_part(const rt_flat *flat, const char *folder, const char *tag, int rank,
                            int rank_count, const rt_flat_save_opts *opts, rt_error *err)
{
    saving job = {.flat = flat};
    RT_TRY(rt_options_read(opts, RT_CONVERT_FORCE | RT_CONVERT_NO_SYNC, &job.opts, sizeof job.opts,
                           err));
    if (!folder || !*folder || !tag)
        return rt_fail(err, RT_ERR_ARG, "saving a part needs a folder and a tag");
    RT_TRY(rt_flat_check_side(flat, RT_FLAT_WEIGHTS, err));
    job.part = (rt_rank_part){rank, rank_count, rt_hash(RT_HASH_START, tag, strlen(tag) + 1)};
    job.part.set = rt_hash(job.part.set, &rank_count, sizeof rank_count);

    RT_TRY(rt_catalog_new("flat buffer", NULL, &job.catalog, err));
    rt_status status = save(&job, folder, err);
    rt_catalog_free(job.catalog);
    return status;
}
