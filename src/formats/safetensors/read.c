/* Reads one file's header. */
#include "formats/safetensors/safetensors.h"

#include "base/json_stream.h"
#include "base/limit.h"
#include "base/numbers.h"

#include <inttypes.h>
#include <string.h>

typedef struct data_range {
    uint64_t begin, end;
    rt_entry *entry;
} data_range;

typedef struct reader {
    rt_file *file;
    const char *path;
    rt_catalog *catalog;
    uint64_t data_start;
    RT_LIST(data_range) ranges;
} reader;

static rt_status read_metadata(const reader *in, json_t *json, rt_error *err)
{
    if (!json_is_object(json) && !json_is_null(json))
        return rt_fail(err, RT_ERR_FORMAT, "%s: __metadata__ is not an object", in->path);
    rt_metadatum *pairs = rt_alloc(json_object_size(json), sizeof *pairs, err);
    if (!pairs)
        return RT_ERR_NOMEM;
    size_t count = 0;
    rt_status status = RT_OK;
    for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at)) {
        rt_metadatum pair = {json_object_iter_key(at),
                             json_string_value(json_object_iter_value(at))};
        if (!pair.value)
            status = rt_fail(err, RT_ERR_FORMAT, "%s: metadata '%s' is not a string", in->path,
                             pair.key);
        pairs[count++] = pair;
    }
    if (status == RT_OK)
        status = rt_catalog_set_metadata(in->catalog, pairs, count, err);
    free(pairs);
    return status;
}

static rt_status read_tensor(reader *in, const char *name, const json_t *json, rt_error *err)
{
    const char *dtype_name = json_string_value(json_object_get(json, "dtype"));
    const json_t *shape_json = json_object_get(json, "shape");
    int64_t shape[RT_MAX_DIMS], offsets[2];
    int ndim = rt_json_sizes(shape_json, RT_MAX_DIMS, shape);
    if (json_array_size(shape_json) > RT_MAX_DIMS)
        return rt_fail(err, RT_ERR_LIMIT, "%s: tensor '%s': %zu dimensions exceed the limit of %d",
                       in->path, name, json_array_size(shape_json), RT_MAX_DIMS);
    if (!dtype_name || ndim < 0 ||
        rt_json_sizes(json_object_get(json, "data_offsets"), 2, offsets) != 2)
        return rt_fail(err, RT_ERR_FORMAT, "%s: tensor '%s': its %s is missing or malformed",
                       in->path, name,
                       !dtype_name ? "dtype"
                       : ndim < 0  ? "shape"
                                   : "data_offsets");
    rt_dtype dtype = rt_dtype_from_name(dtype_name);
    if (!dtype)
        return rt_fail(err, RT_ERR_UNSUPPORTED, "%s: tensor '%s': unknown dtype '%s'", in->path,
                       name, dtype_name);

    data_range range = {(uint64_t)offsets[0], (uint64_t)offsets[1]};
    RT_TRY(rt_catalog_add(in->catalog, &(rt_label){name}, dtype, ndim, shape, &range.entry, err));
    if (offsets[1] - offsets[0] != (int64_t)rt_entry_bytes(range.entry) ||
        rt_volume(ndim, shape) * rt_dtype_bits(dtype) % 8)
        return rt_fail(
            err, RT_ERR_FORMAT, "%s: tensor '%s': %s %s does not fit its %" PRId64 " bytes of data",
            in->path, name, dtype_name, rt_show_dims(ndim, shape).text, offsets[1] - offsets[0]);
    return rt_list_push(&in->ranges, range, err);
}

static rt_status read_member(void *context, const char *key, json_t *value, rt_error *err)
{
    return strcmp(key, "__metadata__") == 0 ? read_metadata(context, value, err)
                                            : read_tensor(context, key, value, err);
}

static int by_place(const void *left, const void *right)
{
    const data_range *a = left, *b = right;
    return a->begin != b->begin ? RT_ORDER(a->begin, b->begin) : RT_ORDER(a->end, b->end);
}

/* Checks that the ranges tile the data, and gives each tensor its own. */
static rt_status attach_data(reader *in, rt_error *err)
{
    uint64_t size = rt_file_size(in->file) - in->data_start, reached = 0;
    if (in->ranges.count)
        qsort(in->ranges.items, in->ranges.count, sizeof *in->ranges.items, by_place);
    for (size_t i = 0; i < in->ranges.count; i++) {
        const data_range *range = &in->ranges.items[i];
        const char *name = range->entry->label.name;
        if (range->begin != reached)
            return rt_fail(err, RT_ERR_FORMAT, "%s: tensor '%s': its data %s at byte %" PRIu64,
                           in->path, name,
                           range->begin < reached ? "overlaps another's" : "follows a hole",
                           in->data_start + range->begin);
        if (range->end > size)
            return rt_fail(err, RT_ERR_FORMAT,
                           "%s: truncated: the file has %" PRIu64 " of %" PRIu64
                           " bytes, and ends in tensor '%s'; the download or copy is incomplete",
                           in->path, rt_file_size(in->file),
                           in->data_start + in->ranges.items[in->ranges.count - 1].end, name);
        rt_view view = {0};
        RT_TRY(rt_catalog_file_range(in->catalog, in->file, in->data_start + range->begin,
                                     range->end - range->begin, &view.storage, err));
        RT_TRY(rt_entry_add_piece(&in->catalog->arena, range->entry, NULL, NULL, &view, RT_NO_RANK,
                                  err));
        reached = range->end;
    }
    if (reached != size)
        return rt_fail(err, RT_ERR_FORMAT,
                       "%s: %" PRIu64 " bytes follow the last tensor; "
                       "was a download resumed wrongly?",
                       in->path, size - reached);
    return RT_OK;
}

static rt_status read_header_size(rt_file *file, uint64_t *size, rt_error *err)
{
    unsigned char bytes[8];
    RT_TRY(rt_file_read(file, 0, bytes, sizeof bytes, err));
    *size = rt_load_le(bytes, sizeof bytes);
    if (*size > rt_file_size(file) - sizeof bytes)
        return rt_fail(err, RT_ERR_FORMAT,
                       "%s: truncated: the header needs %" PRIu64
                       " bytes, but the file has %" PRIu64 "; the download or copy is incomplete",
                       rt_file_name(file), *size, rt_file_size(file));
    return rt_limit_check(err, RT_LIMIT_HEADER, *size, "%s: its header has %" PRIu64 " bytes",
                          rt_file_name(file), *size);
}

rt_status rt_safetensors_read(rt_file *file, rt_catalog *catalog, rt_error *err)
{
    uint64_t size;
    RT_TRY(read_header_size(file, &size, err));
    char *header = rt_alloc(size, 1, err);
    if (!header)
        return RT_ERR_NOMEM;
    reader in = {file, rt_file_name(file), catalog, 8 + size};
    rt_status status = rt_file_read(file, 8, header, size, err);
    if (status == RT_OK)
        status =
            rt_json_each_member((rt_json_cursor){in.path, header, size}, read_member, &in, err);
    if (status == RT_OK)
        status = attach_data(&in, err);
    free(in.ranges.items);
    free(header);
    return status;
}

rt_status rt_safetensors_take_metadata(rt_catalog *catalog, const char *key, const char **value,
                                       rt_error *err)
{
    rt_origin *origin = &catalog->origin;
    rt_metadatum *rest = rt_arena_alloc(&catalog->arena, origin->metadata_count, sizeof *rest, err);
    if (!rest)
        return RT_ERR_NOMEM;
    size_t kept = 0;
    *value = NULL;
    for (size_t i = 0; i < origin->metadata_count; i++) {
        if (strcmp(origin->metadata[i].key, key) == 0)
            *value = origin->metadata[i].value;
        else
            rest[kept++] = origin->metadata[i];
    }
    origin->metadata = rest;
    origin->metadata_count = kept;
    return RT_OK;
}
