#include "formats/safetensors/ranks.h"

#include "base/crc32.h"
#include "base/json.h"

#include <inttypes.h>
#include <string.h>

void rt_rank_describe_tensor(rt_text *text, const rt_entry *entry, const int64_t *local_shape)
{
    rt_text_put(text, "\n");
    rt_text_put(text, entry->label.name);
    rt_text_put(text, " ");
    rt_text_put(text, rt_dtype_name(entry->dtype));
    rt_text_put(text, " ");
    rt_json_add_sizes(text, entry->ndim, local_shape);
}

static void add_runs(rt_text *text, const rt_runs *runs)
{
    rt_text_put(text, "[");
    for (size_t i = 0; i < runs->count; i++) {
        rt_text_put(text, i ? "," : "");
        rt_text_add_integer(text, runs->items[i].start);
        rt_text_put(text, ",");
        rt_text_add_integer(text, runs->items[i].length);
    }
    rt_text_put(text, "]");
}

static void add_range(rt_text *text, const rt_range *range)
{
    rt_text_put(text, ",");
    rt_json_add_sizes(text, range->ndim, range->shape);
    rt_text_format(text, ",{\"first\":%" PRId64, range->first);
    int in_place = 0;
    while (in_place < range->ndim && range->order[in_place] == in_place)
        in_place++;
    if (in_place < range->ndim) {
        rt_text_put(text, ",\"order\":");
        rt_json_add_sizes(text, range->ndim, range->order);
    }
    rt_text_put(text, "}");
}

static void add_cuts(rt_text *text, const rt_output_tensor *tensor)
{
    const rt_entry *entry = tensor->entry;
    int cut_dims = entry->ndim;
    while (cut_dims &&
           rt_shard_is_whole_along(tensor->shard, cut_dims - 1, entry->shape[cut_dims - 1]))
        cut_dims--;
    if (cut_dims) {
        rt_text_put(text, ",");
        rt_json_add_sizes(text, entry->ndim, entry->shape);
        for (int d = 0; d < cut_dims; d++) {
            rt_text_put(text, d ? "," : ",[");
            add_runs(text, &tensor->shard->dims[d]);
        }
        rt_text_put(text, "]");
    }
}

static void add_record(rt_text *text, const rt_output *output, const rt_output_file *file,
                       const rt_output_tensor *tensor)
{
    rt_text_format(text, "[\"%08" PRIx32 "\"", tensor->storage ? tensor->storage->crc : 0);
    if (output->part)
        add_range(text, &output->part->ranges[tensor - file->tensors.items]);
    else
        add_cuts(text, tensor);
    rt_text_put(text, "]");
}

/* Parts of flat buffers have no layout, and so a mesh of no axes. */
static void add_head(rt_text *entry, const rt_output *output, int rank, uint64_t set)
{
    const rt_layout *layout = output->layout;
    rt_text_format(entry,
                   "{\"version\":%d,\"set\":\"%016" PRIx64 "\",\"rank\":%d,\"ranks\":%d,\"mesh\":{",
                   RT_RANK_VERSION, set, layout ? rank : output->part->rank,
                   layout ? layout->rank_count : output->part->rank_count);
    for (int i = 0; layout && i < layout->axis_count; i++) {
        rt_text_put(entry, i ? "," : "");
        rt_json_add_string(entry, layout->axes[i].name);
        rt_text_format(entry, ":%d", layout->axes[i].size);
    }
    rt_text_put(entry, "},\"tensors\":[");
}

/* Gives the text that the check covers, whose first `*entry_size` bytes start the entry. */
static rt_status build_covered(const rt_output *output, const rt_output_file *file, uint64_t set,
                               rt_text *text, size_t *entry_size, rt_error *err)
{
    size_t count = file->tensors.count;
    const rt_output_tensor *const *sorted = file->state;
    add_head(text, output, file->rank, set);
    for (size_t i = 0; i < count; i++) {
        rt_text_put(text, i ? "," : "");
        add_record(text, output, file, sorted[i]);
    }
    rt_text_put(text, "]");
    *entry_size = text->size;
    for (size_t i = 0; i < count; i++)
        rt_rank_describe_tensor(text, sorted[i]->entry, sorted[i]->shape);

    return rt_text_status(text, err);
}

rt_status rt_rank_entry_build(const rt_output *output, const rt_output_file *file, uint64_t set,
                              rt_text *entry, rt_error *err)
{
    size_t entry_size;
    RT_TRY(build_covered(output, file, set, entry, &entry_size, err));
    uint32_t check = rt_crc32(0, entry->bytes, entry->size);
    entry->size = entry_size;
    rt_text_format(entry, RT_RANK_CHECK_MEMBER "%08" PRIx32 "\"}", check);
    return rt_text_status(entry, err);
}

rt_status rt_rank_set_id(const rt_output *output, uint64_t *set, rt_error *err)
{
    rt_text covered = {0};
    rt_status status = RT_OK;
    *set = RT_HASH_START;
    for (int rank = 0; status == RT_OK && rank < output->layout->rank_count; rank++) {
        size_t entry_size;
        covered.size = 0;
        status = build_covered(output, output->files.items[rank], 0, &covered, &entry_size, err);
        *set = rt_hash(*set, covered.bytes, covered.size);
    }
    rt_text_free(&covered);
    return status;
}
