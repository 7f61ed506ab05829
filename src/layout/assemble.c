/* Joins rank files that do not describe themselves. The layout says where each part belongs; the
 * parts' shapes give only the full size, and must then be exactly what the layout would cut. */
#include "layout/layout.h"

#include "base/numbers.h"

typedef struct assembly {
    const rt_layout *layout;
    rt_catalog *const *ranks;
    const rt_entry **locals; /* The tensor in hand, by rank. */
    rt_catalog *out;
    rt_arena scratch;
} assembly;

static rt_status find_locals(assembly *job, const rt_entry *first, int first_rank, rt_error *err)
{
    for (int rank = 0; rank < job->layout->rank_count; rank++) {
        const char *path = job->ranks[rank]->origin.path;
        const rt_entry *local = job->locals[rank] =
            rt_catalog_find(job->ranks[rank], first->label.name);
        if (!local)
            return rt_fail(err, RT_ERR_FORMAT, "%s: tensor '%s' is missing, although %s has it",
                           path, first->label.name, job->ranks[first_rank]->origin.path);
        if (local->ndim != first->ndim)
            return rt_fail(err, RT_ERR_FORMAT, "%s: tensor '%s' has %d dimensions, but %d in %s",
                           path, first->label.name, local->ndim, first->ndim,
                           job->ranks[first_rank]->origin.path);
    }
    return RT_OK;
}

/* Adds up dimension `dim` over the ranks that differ from `rank` along the axes from `axis` on. */
static int64_t joined_size(const assembly *job, const rt_split *split, int dim, int axis, int rank)
{
    if (axis == split->count)
        return job->locals[rank]->shape[dim];
    int64_t size = 0;
    for (int i = 0; i < split->axes[axis].size; i++) {
        int64_t part = joined_size(job, split, dim, axis + 1, rank + i * split->axes[axis].stride);
        if (rt_add_overflows(size, part, &size))
            return INT64_MAX; /* Refused as a shape. */
    }
    return size;
}

static rt_status assemble_entry(assembly *job, const rt_entry *first, int first_rank, rt_error *err)
{
    RT_TRY(find_locals(job, first, first_rank, err));
    const rt_layout_rule *rule = rt_layout_find(job->layout, first->label.name);
    int64_t shape[RT_MAX_DIMS];
    for (int d = 0; d < first->ndim; d++)
        shape[d] =
            d < rule->split_count ? joined_size(job, &rule->splits[d], d, 0, 0) : first->shape[d];

    rt_entry *entry;
    RT_TRY(rt_catalog_add(job->out, &first->label, first->dtype, first->ndim, shape, &entry, err));
    for (int rank = 0; rank < job->layout->rank_count; rank++) {
        rt_shard *shard;
        RT_TRY(rt_layout_shard(job->layout, rule, entry, rank, &job->scratch, &shard, err));
        rt_status status =
            rt_entry_add_shard(&job->out->arena, entry, shard, job->locals[rank], rank, err);
        if (status != RT_OK) {
            rt_error_prefix(err, "%s: ", job->ranks[rank]->origin.path);
            rt_error_append(err, " under the layout %s", job->layout->origin);
            return status;
        }
    }
    rt_arena_free(&job->scratch);
    return RT_OK;
}

static rt_status assemble_all(assembly *job, rt_error *err)
{
    for (int rank = 0; rank < job->layout->rank_count; rank++) {
        const rt_catalog *local = job->ranks[rank];
        for (size_t i = 0; i < local->entries.count; i++) {
            if (!rt_catalog_find(job->out, local->entries.items[i]->label.name))
                RT_TRY(assemble_entry(job, local->entries.items[i], rank, err));
        }
        RT_TRY(rt_catalog_adopt(job->out, local, err));
    }
    return rt_layout_check_rules(job->layout, job->out, err);
}

static rt_status record_mesh(const rt_layout *layout, rt_catalog *out, rt_error *err)
{
    rt_text mesh = {0};
    rt_layout_show_mesh(layout, &mesh);
    rt_status status = rt_text_status(&mesh, err);
    if (status == RT_OK) {
        out->origin.rank_count = layout->rank_count;
        out->origin.mesh = rt_arena_text(&out->arena, mesh.bytes, mesh.size, err);
        status = out->origin.mesh ? RT_OK : RT_ERR_NOMEM;
    }
    rt_text_free(&mesh);
    return status;
}

rt_status rt_layout_assemble(const rt_layout *layout, rt_catalog *const *ranks, rt_catalog *out,
                             rt_error *err)
{
    assembly job = {.layout = layout, .ranks = ranks, .out = out};
    job.locals = rt_alloc((size_t)layout->rank_count, sizeof *job.locals, err);
    rt_status status = job.locals ? assemble_all(&job, err) : RT_ERR_NOMEM;
    free((void *)job.locals);
    rt_arena_free(&job.scratch);
    return status == RT_OK ? record_mesh(layout, out, err) : status;
}
