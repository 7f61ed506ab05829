#include "formats/deepspeed/zero.h"

#include "base/numbers.h"

rt_status rt_zero_flat_read(const rt_zero_file *file, const rt_node *node, const char *name,
                            int rank, rt_zero_flat *out, rt_error *err)
{
    rt_torch_tensor tensor;
    RT_TRY(rt_torch_tensor_of(file->archive, node, name, &tensor, err));
    if (rt_dtype_is_packed(tensor.dtype) ||
        !rt_is_row_major(tensor.ndim, tensor.shape, tensor.view.strides))
        return rt_fail(err, RT_ERR_FORMAT, "%s: tensor '%s': is not a flat buffer", file->path,
                       name);
    *out = (rt_zero_flat){tensor.dtype, rt_volume(tensor.ndim, tensor.shape), tensor.view, rank};
    out->view.strides = NULL;
    return RT_OK;
}

int64_t rt_zero_tape_length(const rt_zero_tape *tape)
{
    int64_t length = -tape->used;
    for (const rt_zero_flat *flat = tape->flat; flat < tape->end; flat++) {
        if (rt_add_overflows(length, flat->count, &length))
            return -1;
    }
    return length;
}

static void skip_spent(rt_zero_tape *tape)
{
    while (tape->used == tape->flat->count && tape->flat + 1 < tape->end)
        *tape = (rt_zero_tape){tape->flat + 1, tape->end};
}

rt_dtype rt_zero_tape_dtype(rt_zero_tape *tape)
{
    skip_spent(tape);
    return tape->flat->dtype;
}

static rt_status place(const rt_zero_tape *tape, int64_t count, rt_catalog *catalog,
                       rt_entry *entry, int64_t first, rt_error *err)
{
    const rt_zero_flat *flat = tape->flat;
    count = RT_MIN(count, rt_volume(entry->ndim, entry->shape) - first);
    if (count <= 0 || !flat->dtype)
        return RT_OK;
    rt_view view = flat->view;
    if (flat->dtype != entry->dtype)
        return rt_fail(err, RT_ERR_FORMAT, "%s: tensor '%s': rank %d holds it as %s, another as %s",
                       rt_storage_name(view.storage), entry->label.name, flat->rank,
                       rt_dtype_name(flat->dtype), rt_dtype_name(entry->dtype));
    view.offset += rt_dtype_bytes(flat->dtype, (uint64_t)tape->used);
    return rt_entry_add_range(&catalog->arena, entry, first, count, &view, flat->rank, err);
}

rt_status rt_zero_tape_take(rt_zero_tape *tape, int64_t count, rt_catalog *catalog, rt_entry *entry,
                            int64_t first, rt_error *err)
{
    for (int64_t done = 0, step; done < count; done += step) {
        skip_spent(tape);
        step = RT_MIN(count - done, tape->flat->count - tape->used);
        if (entry)
            RT_TRY(place(tape, step, catalog, entry, first + done, err));
        tape->used += step;
    }
    return RT_OK;
}
