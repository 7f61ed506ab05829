/* Lays the items' archives end to end in each rank's files. */
#include "formats/dcp/dcp.h"
#include "formats/dcp/items.h"

#include <stdio.h>

typedef struct rank_files {
    rt_output_file *current;
    int count;
} rank_files;

typedef struct writer {
    rt_output *output;
    rank_files *ranks;
    uint64_t *loads;
} writer;

static rt_torch_save archive_of(const rt_dcp_item *item, const rt_dcp_chunk *chunk)
{
    return (rt_torch_save){
        .file = chunk->file,
        .offset = chunk->offset,
        .tensors = item->entry_count ? &chunk->file->tensors.items[chunk->first_tensor] : NULL,
        .tensor_count = item->entry_count,
        .values = item->values,
        .value_count = item->value_count,
        .nesting = item->is_nested ? RT_TORCH_NESTED : RT_TORCH_BARE,
        .skipped_keys = item->is_nested ? item->label.key_count : 0,
    };
}

static rt_status start_file(writer *out, int rank, rt_error *err)
{
    rank_files *files = &out->ranks[rank];
    char name[64];
    snprintf(name, sizeof name, "__%d_%d.distcp", rank, files->count++);
    RT_TRY(rt_output_add_file(out->output, name, &files->current, err));
    files->current->rank = rank;
    return RT_OK;
}

static uint64_t data_size(const rt_dcp_item *item, const rt_shard *box)
{
    if (box)
        return rt_dtype_bytes(item->entries[0]->dtype, (uint64_t)rt_volume(box->ndim, box->shape));
    uint64_t size = 0;
    for (size_t i = 0; i < item->entry_count; i++)
        size += rt_entry_bytes(item->entries[i]);
    return size;
}

static rt_status place_chunk(writer *out, const rt_dcp_item *item, rt_dcp_chunk *chunk,
                             rt_error *err)
{
    const rank_files *files = &out->ranks[chunk->rank];
    uint64_t used = files->current->size;
    if (used && used + data_size(item, chunk->box) > out->output->max_file_size)
        RT_TRY(start_file(out, chunk->rank, err));
    rt_output_file *file = chunk->file = files->current;
    chunk->first_tensor = file->tensors.count;
    chunk->offset = file->size;
    for (size_t i = 0; i < item->entry_count; i++)
        RT_TRY(rt_output_assign(file, item->entries[i], chunk->box, err));
    rt_torch_save archive = archive_of(item, chunk);
    RT_TRY(rt_torch_save_arrange(out->output, &archive, &chunk->size, err));
    file->size += chunk->size;
    return RT_OK;
}

static rt_status place_item(writer *out, rt_dcp_item *item, rt_error *err)
{
    const rt_layout *layout = out->output->layout;
    rt_arena *arena = &out->output->target->arena;
    if (layout && rt_dcp_item_is_tensor(item) && rt_entry_bytes(item->entries[0])) {
        RT_TRY(rt_dcp_item_split(layout, out->loads, arena, item, err));
    } else {
        item->chunk_count = 1;
        item->chunks = rt_arena_alloc(arena, 1, sizeof *item->chunks, err);
        if (!item->chunks)
            return RT_ERR_NOMEM;
    }
    for (size_t i = 0; i < item->chunk_count; i++)
        RT_TRY(place_chunk(out, item, &item->chunks[i], err));
    return RT_OK;
}

static rt_status place_items(rt_output *output, rt_dcp_items *items, rt_error *err)
{
    rt_arena *arena = &output->target->arena;
    int rank_count = output->layout ? output->layout->rank_count : 1;
    writer out = {output, rt_arena_alloc(arena, (size_t)rank_count, sizeof *out.ranks, err),
                  rt_arena_alloc(arena, (size_t)rank_count, sizeof *out.loads, err)};
    if (!out.ranks || !out.loads)
        return RT_ERR_NOMEM;
    for (int rank = 0; rank < rank_count; rank++)
        RT_TRY(start_file(&out, rank, err));
    for (size_t i = 0; i < items->count; i++)
        RT_TRY(place_item(&out, &items->items[i], err));
    output->files.items[0]->state = items;
    return RT_OK;
}

rt_status rt_dcp_arrange(rt_output *output, rt_error *err)
{
    if (!output->is_folder)
        return rt_fail(err, RT_ERR_ARG,
                       "%s: dcp is a folder, but this name ends like a file's; end it with /",
                       output->destination);
    if (output->layout)
        RT_TRY(rt_layout_check_rules(output->layout, output->target, err));
    rt_dcp_items *items = rt_arena_alloc(&output->target->arena, 1, sizeof *items, err);
    if (!items)
        return RT_ERR_NOMEM;
    RT_TRY(rt_dcp_items_list(output->target, items, err));
    output->is_divided_by_size = true;
    RT_TRY(place_items(output, items, err));

    rt_text metadata = {0};
    rt_dcp_items_describe(items, &metadata);
    rt_status status = rt_output_add_text(output, RT_DCP_METADATA, &metadata, err);
    rt_text_free(&metadata);
    RT_TRY(status);
    RT_TRY(rt_output_drop_metadata(output, "dcp", err));
    return rt_torch_note_dropped(output, err);
}

rt_status rt_dcp_seal(rt_output *output, rt_error *err)
{
    const rt_dcp_items *items = output->files.items[0]->state;
    for (size_t i = 0; i < items->count; i++) {
        const rt_dcp_item *item = &items->items[i];
        for (size_t c = 0; c < item->chunk_count; c++) {
            rt_torch_save archive = archive_of(item, &item->chunks[c]);
            RT_TRY(rt_torch_save_seal(&archive, err));
        }
    }
    return RT_OK;
}
