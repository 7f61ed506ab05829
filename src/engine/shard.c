/* Fills one rank's tensor in memory. Unlike a new file, that does not start as zeros. */
#include "engine/plan.h"

#include "base/numbers.h"

/* Zeros `length` indices of `local` along `dim`, from `start` on. */
static rt_status add_zeros(rt_plan *plan, rt_arena *arena, const rt_entry *local, int dim,
                           int64_t start, int64_t length, rt_error *err)
{
    rt_box slab = rt_whole_box(local->ndim, local->shape);
    slab.start[dim] = start;
    slab.extent[dim] = length;
    rt_entry *zeros, *padding;
    RT_TRY(rt_entry_new(arena, &local->label, local->dtype, local->ndim, slab.extent, &zeros, err));
    RT_TRY(rt_entry_add_piece(arena, zeros, NULL, NULL, &(rt_view){0}, RT_NO_RANK, err));
    RT_TRY(
        rt_entry_new(arena, &local->label, local->dtype, local->ndim, slab.extent, &padding, err));
    RT_TRY(
        rt_entry_add_part(arena, padding, NULL, local, slab.start, slab.extent, RT_NO_RANK, err));
    return rt_plan_add(plan, zeros, padding, err);
}

rt_status rt_plan_add_padding(rt_plan *plan, rt_arena *arena, const int64_t *shape,
                              const rt_shard *shard, const rt_entry *local, rt_error *err)
{
    for (int d = 0; d < shard->ndim; d++) {
        int64_t held = 0;
        for (size_t i = 0; i < shard->dims[d].count; i++) {
            rt_run run = shard->dims[d].items[i];
            int64_t beyond = RT_MIN(run.length, run.start + run.length - shape[d]);
            held += run.length;
            if (beyond > 0)
                RT_TRY(add_zeros(plan, arena, local, d, held - beyond, beyond, err));
        }
    }
    return RT_OK;
}

rt_status rt_plan_add_shard(rt_plan *plan, rt_arena *arena, const rt_entry *from,
                            const rt_shard *shard, const rt_entry *local, rt_error *err)
{
    /* The whole tensor with only this shard's pieces, so that only those are read. */
    rt_entry *wanted;
    RT_TRY(rt_entry_new(arena, &from->label, local->dtype, from->ndim, from->shape, &wanted, err));
    RT_TRY(rt_entry_add_shard(arena, wanted, shard, local, RT_NO_RANK, err));
    RT_TRY(rt_plan_add_padding(plan, arena, from->shape, shard, local, err));
    return rt_plan_add(plan, from, wanted, err);
}
