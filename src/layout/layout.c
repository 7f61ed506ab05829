#include "layout/layout.h"

#include "base/names.h"
#include "catalog/rules.h"

#include <string.h>

rt_status rt_layout_new(const char *origin, rt_layout **out, rt_error *err)
{
    rt_layout *layout = *out = rt_alloc(1, sizeof *layout, err);
    if (!layout)
        return RT_ERR_NOMEM;
    layout->rank_count = 1;
    layout->origin = rt_arena_text(&layout->arena, origin, strlen(origin), err);
    if (layout->origin)
        return RT_OK;
    free(layout);
    *out = NULL;
    return RT_ERR_NOMEM;
}

void rt_layout_free(rt_layout *layout)
{
    if (!layout)
        return;
    free(layout->rules.items);
    rt_arena_free(&layout->arena);
    free(layout);
}

int rt_layout_rank_count(const rt_layout *layout)
{
    return layout ? layout->rank_count : 0;
}

rt_status rt_layout_add_axis(rt_layout *layout, const char *name, int64_t size, rt_error *err)
{
    if (size < 1)
        return rt_fail(err, RT_ERR_FORMAT, "the size must be a whole number, 1 or more");
    if (layout->axis_count == RT_MAX_AXES || size > RT_MAX_RANKS / layout->rank_count)
        return rt_fail(err, RT_ERR_LIMIT, "the mesh exceeds the limit of %d axes and %d ranks",
                       RT_MAX_AXES, RT_MAX_RANKS);
    name = rt_arena_text(&layout->arena, name, strlen(name), err);
    if (!name)
        return RT_ERR_NOMEM;
    for (int i = 0; i < layout->axis_count; i++)
        layout->axes[i].stride *= (int)size;
    layout->axes[layout->axis_count++] = (rt_axis){name, (int)size, 1};
    layout->rank_count *= (int)size;
    return RT_OK;
}

void rt_layout_show_mesh(const rt_layout *layout, rt_text *text)
{
    rt_text_put(text, "");
    for (int i = 0; i < layout->axis_count; i++)
        rt_text_format(text, "%s%s=%d", i ? ", " : "", layout->axes[i].name, layout->axes[i].size);
}

rt_status rt_layout_check_rules(const rt_layout *layout, const rt_catalog *catalog, rt_error *err)
{
    for (size_t i = 0; i < layout->rules.count; i++) {
        const char *const globs[] = {layout->rules.items[i].match, NULL};
        rt_status status = rt_rule_check_globs(catalog, "match", globs, err);
        if (status != RT_OK) {
            rt_error_prefix(err, "%s: tensors[%zu].", layout->origin, i);
            return status;
        }
    }
    return RT_OK;
}

const rt_layout_rule *rt_layout_find(const rt_layout *layout, const char *name)
{
    static const rt_layout_rule whole = {.match = "*"};
    for (size_t i = 0; i < layout->rules.count; i++) {
        if (rt_glob_matches(layout->rules.items[i].match, name))
            return &layout->rules.items[i];
    }
    return &whole;
}

static rt_run cut(const rt_split *split, int64_t size, int rank)
{
    rt_run run = {0, size};
    for (int i = 0; i < split->count; i++) {
        const rt_axis *axis = &split->axes[i];
        run = rt_run_chunk(run, axis->size, rank / axis->stride % axis->size);
    }
    return run;
}

rt_status rt_layout_shard(const rt_layout *layout, const rt_layout_rule *rule,
                          const rt_entry *entry, int rank, rt_arena *arena, rt_shard **out,
                          rt_error *err)
{
    RT_TRY(rt_shard_new(arena, entry->ndim, entry->shape, out, err));
    for (int d = 0; d < rule->split_count; d++) {
        if (!rule->splits[d].count)
            continue;
        if (d >= entry->ndim)
            return rt_fail(
                err, RT_ERR_ARG,
                "%s: the rule for '%s' splits dimension %d, but tensor '%s' has shape %s",
                layout->origin, rule->match, d, entry->label.name,
                rt_show_dims(entry->ndim, entry->shape).text);
        rt_run run = cut(&rule->splits[d], entry->shape[d], rank);
        RT_TRY(rt_shard_set_runs(arena, *out, d, &run, 1, err));
    }
    return RT_OK;
}
