/* Reads and checks the entry by which one rank file describes itself. */
#include "formats/safetensors/ranks.h"

#include "base/crc32.h"
#include "base/json_stream.h"
#include "formats/safetensors/safetensors.h"

#include <string.h>

static rt_status malformed(const rt_catalog *catalog, const char *what, rt_error *err)
{
    return rt_fail(err, RT_ERR_FORMAT, "%s: the rank file's header has a malformed %s",
                   catalog->origin.path, what);
}

static bool read_crc(const json_t *json, uint32_t *crc)
{
    const char *text = json_string_value(json);
    if (!text || strspn(text, "0123456789abcdef") != 8 || text[8])
        return false;
    *crc = (uint32_t)strtoul(text, NULL, 16);
    return true;
}

static rt_status read_runs(rt_catalog *catalog, const json_t *json, rt_shard *shard, int dim,
                           rt_error *err)
{
    size_t count = json_array_size(json) / 2;
    rt_run *runs = rt_arena_alloc(&catalog->arena, count, sizeof *runs, err);
    if (!runs)
        return RT_ERR_NOMEM;
    bool valid = json_is_array(json) && json_array_size(json) % 2 == 0;
    for (size_t i = 0; valid && i < count; i++) {
        const json_t *start = json_array_get(json, 2 * i),
                     *length = json_array_get(json, 2 * i + 1);
        runs[i] = (rt_run){json_integer_value(start), json_integer_value(length)};
        valid = json_is_integer(start) && json_is_integer(length);
    }
    rt_status status =
        valid ? rt_shard_set_runs(&catalog->arena, shard, dim, runs, count, err) : RT_ERR_FORMAT;
    return status == RT_ERR_FORMAT ? malformed(catalog, "list of ranges", err) : status;
}

static rt_status read_range(rt_catalog *catalog, const json_t *json, rt_rank_tensor *tensor,
                            rt_error *err)
{
    const json_t *first = json_object_get(json, "first"), *listed = json_object_get(json, "order");
    int ndim = tensor->ndim;
    int64_t *order = rt_arena_alloc(&catalog->arena, (size_t)ndim, sizeof *order, err);
    if (!order)
        return RT_ERR_NOMEM;
    for (int d = 0; d < ndim; d++)
        order[d] = d;
    if (!json_is_integer(first) || (listed && rt_json_sizes(listed, ndim, order) != ndim) ||
        !rt_is_order(ndim, order))
        return malformed(catalog, "range", err);
    tensor->range = (rt_range){ndim, tensor->shape, order, json_integer_value(first)};
    return RT_OK;
}

static rt_status read_record(rt_catalog *catalog, const json_t *json, rt_rank_tensor *tensor,
                             rt_error *err)
{
    const rt_entry *local = tensor->local;
    const json_t *full = json_array_get(json, 1), *cuts = json_array_get(json, 2);
    int64_t shape[RT_MAX_DIMS];
    uint32_t crc;
    tensor->ndim = full ? rt_json_sizes(full, RT_MAX_DIMS, shape) : local->ndim;
    if (!read_crc(json_array_get(json, 0), &crc) || tensor->ndim < 0 ||
        (full && !json_is_array(cuts) && !json_is_object(cuts)) ||
        json_array_size(cuts) > (size_t)tensor->ndim)
        return malformed(catalog, "tensor record", err);
    if (local->piece_count) {
        local->pieces[0].view.storage->crc_use = RT_CRC_EXPECTED;
        local->pieces[0].view.storage->crc = crc;
    }

    rt_shard *shard;
    tensor->shape = rt_arena_copy(&catalog->arena, full ? shape : local->shape,
                                  (size_t)tensor->ndim, sizeof *shape, err);
    if (!tensor->shape)
        return RT_ERR_NOMEM;
    if (json_is_object(cuts))
        return read_range(catalog, cuts, tensor, err);
    RT_TRY(rt_shard_new(&catalog->arena, tensor->ndim, tensor->shape, &shard, err));
    for (size_t d = 0; d < json_array_size(cuts); d++)
        RT_TRY(read_runs(catalog, json_array_get(cuts, d), shard, (int)d, err));
    tensor->shard = shard;
    return RT_OK;
}

static int by_name(const void *a, const void *b)
{
    return strcmp((*(const rt_rank_tensor *const *)a)->local->label.name,
                  (*(const rt_rank_tensor *const *)b)->local->label.name);
}

static rt_status check_header(const rt_catalog *catalog, const char *entry, const json_t *json,
                              rt_rank_tensor *const *sorted, rt_error *err)
{
    const char *end = entry;
    for (const char *found = entry; (found = strstr(found, RT_RANK_CHECK_MEMBER)); found++)
        end = found;
    rt_text covered = {0};
    rt_text_add(&covered, entry, (size_t)(end - entry));
    for (size_t i = 0; i < catalog->entries.count; i++)
        rt_rank_describe_tensor(&covered, sorted[i]->local, sorted[i]->local->shape);
    rt_status status = rt_text_status(&covered, err);
    uint32_t check;
    if (status == RT_OK && (!read_crc(json_object_get(json, "check"), &check) ||
                            !rt_crc32_passes(rt_crc32(0, covered.bytes, covered.size), check)))
        status = rt_fail(err, RT_ERR_CORRUPT,
                         "%s: checksum failed: the header is damaged, or another tool changed the "
                         "file's tensors",
                         catalog->origin.path);
    rt_text_free(&covered);
    return status;
}

static rt_status read_mesh(rt_catalog *catalog, json_t *mesh, rt_rank_file *out, rt_error *err)
{
    if (json_object_size(mesh) > RT_MAX_AXES)
        return malformed(catalog, "mesh", err);
    for (void *at = json_object_iter(mesh); at; at = json_object_iter_next(mesh, at)) {
        out->mesh = rt_arena_format(&catalog->arena, err, "%s%s%s=%lld", out->mesh ? out->mesh : "",
                                    out->mesh ? ", " : "", json_object_iter_key(at),
                                    json_integer_value(json_object_iter_value(at)));
        if (!out->mesh)
            return RT_ERR_NOMEM;
    }
    return RT_OK;
}

static rt_status read_place(rt_catalog *catalog, const json_t *json, rt_rank_file *out,
                            rt_error *err)
{
    const json_t *rank = json_object_get(json, "rank");
    json_int_t count = json_integer_value(json_object_get(json, "ranks"));
    const char *set = json_string_value(json_object_get(json, "set"));
    if (!set || !json_is_integer(rank) || json_integer_value(rank) < 0 ||
        json_integer_value(rank) >= count || count > RT_MAX_RANKS)
        return malformed(catalog, "rank or set", err);
    out->rank = (int)json_integer_value(rank);
    out->rank_count = (int)count;
    out->set = rt_arena_text(&catalog->arena, set, strlen(set), err);
    return out->set ? read_mesh(catalog, json_object_get(json, "mesh"), out, err) : RT_ERR_NOMEM;
}

/* Runs along several dimensions multiply, and each box that they make becomes a piece. */
static rt_status check_boxes(const rt_catalog *catalog, const rt_rank_file *file, size_t entry_size,
                             rt_error *err)
{
    double total = 0;
    for (size_t i = 0; i < catalog->entries.count; i++) {
        const rt_shard *shard = file->tensors[i].shard;
        double boxes = 1;
        for (int d = 0; shard && d < shard->ndim; d++)
            boxes *= (double)shard->dims[d].count;
        total += boxes;
    }
    if (total <= (double)entry_size)
        return RT_OK;
    return rt_fail(err, RT_ERR_LIMIT,
                   "%s: its cuts make %.0f parts: over the limit of one for each byte of its "
                   "'" RT_RANK_KEY "' entry",
                   catalog->origin.path, total);
}

static rt_status read_records(rt_catalog *catalog, rt_json_cursor records,
                              rt_rank_tensor *const *sorted, rt_error *err)
{
    for (size_t i = 0;; i++) {
        json_t *record;
        rt_status status = rt_json_next_item(&records, &record, err);
        if (status == RT_ERR_NOMEM)
            return status;
        bool is_past_last = i == catalog->entries.count;
        if (status != RT_OK || !record != is_past_last)
            status = malformed(catalog, "list of tensors", err);
        else if (record)
            status = read_record(catalog, record, sorted[i], err);
        json_decref(record);
        if (status != RT_OK || is_past_last)
            return status;
    }
}

static rt_status read_entry(rt_catalog *catalog, const char *entry, const json_t *json,
                            rt_json_cursor records, rt_rank_file *out, rt_error *err)
{
    json_int_t version = json_integer_value(json_object_get(json, "version"));
    if (version != RT_RANK_VERSION)
        return rt_fail(err, RT_ERR_UNSUPPORTED,
                       "%s: is a rank file of format version %lld, but this retensor reads version "
                       "%d; use a newer one",
                       catalog->origin.path, version, RT_RANK_VERSION);
    size_t count = catalog->entries.count;
    rt_rank_tensor **sorted = rt_arena_alloc(&catalog->arena, count, sizeof *sorted, err);
    out->tensors = rt_arena_alloc(&catalog->arena, count, sizeof *out->tensors, err);
    if (!sorted || !out->tensors)
        return RT_ERR_NOMEM;
    for (size_t i = 0; i < count; i++) {
        out->tensors[i].local = catalog->entries.items[i];
        sorted[i] = &out->tensors[i];
    }
    qsort((void *)sorted, count, sizeof *sorted, by_name);

    RT_TRY(check_header(catalog, entry, json, sorted, err));
    RT_TRY(read_place(catalog, json, out, err));
    RT_TRY(read_records(catalog, records, sorted, err));
    return check_boxes(catalog, out, strlen(entry), err);
}

rt_status rt_rank_file_read(rt_catalog *catalog, rt_rank_file *out, rt_error *err)
{
    *out = (rt_rank_file){0};
    const char *entry;
    RT_TRY(rt_safetensors_take_metadata(catalog, RT_RANK_KEY, &entry, err));
    if (!entry)
        return RT_OK;
    json_t *json;
    rt_json_cursor text = {catalog->origin.path, entry, strlen(entry)}, records;
    rt_status status = rt_json_parse_around(text, "tensors", &json, &records, err);
    if (status == RT_ERR_FORMAT)
        status = malformed(catalog, "'" RT_RANK_KEY "' entry", err);
    if (status == RT_OK)
        status = read_entry(catalog, entry, json, records, out, err);
    json_decref(json);
    return status;
}

rt_status rt_rank_file_read_alone(rt_catalog *catalog, rt_error *err)
{
    rt_rank_file file;
    RT_TRY(rt_rank_file_read(catalog, &file, err));
    bool is_whole = file.rank_count <= 1;
    for (size_t i = 0; file.rank_count == 1 && i < catalog->entries.count; i++) {
        const rt_rank_tensor *tensor = &file.tensors[i];
        is_whole &= tensor->shard != NULL;
        for (int d = 0; is_whole && d < tensor->ndim; d++)
            is_whole &= rt_shard_is_whole_along(tensor->shard, d, tensor->shape[d]);
    }
    if (is_whole)
        return RT_OK;
    catalog->origin.partial = rt_arena_format(
        &catalog->arena, err,
        "%s: holds only the slices of rank %d of %d; name its folder for the whole model",
        catalog->origin.path, file.rank, file.rank_count);
    return catalog->origin.partial ? RT_OK : RT_ERR_NOMEM;
}
