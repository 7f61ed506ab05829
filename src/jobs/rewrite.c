#include "jobs/rewrite.h"

#include "catalog/rules.h"
#include "jobs/checkpoint.h"

/* Makes the empty catalog that the next rule fills from its parent. */
static rt_status next_stage(rt_rewrite *rewrite, rt_catalog **stage, rt_error *err)
{
    RT_TRY(rt_catalog_derive(rewrite->result, stage, err));
    rt_status status = rt_list_push(&rewrite->stages, *stage, err);
    if (status == RT_OK)
        rewrite->result = *stage;
    else
        rt_catalog_free(*stage);
    return status;
}

static bool has_items(const char *const *list)
{
    return list && *list;
}

rt_status rt_rewrite_run(const rt_catalog *source, const rt_convert_opts *opts, rt_rewrite *out,
                         rt_error *err)
{
    *out = (rt_rewrite){source};
    if (source->origin.partial)
        return rt_fail(err, RT_ERR_FORMAT, "%s", source->origin.partial);
    if (has_items(opts->keep_dtype) && !opts->dtype)
        return rt_fail(err, RT_ERR_ARG, "--keep-dtype needs --dtype");

    rt_catalog *stage;
    if (opts->select) {
        RT_TRY(next_stage(out, &stage, err));
        RT_TRY(rt_rule_select(stage->parent, opts->select, stage, err));
    }
    if (has_items(opts->include) || has_items(opts->exclude)) {
        RT_TRY(next_stage(out, &stage, err));
        RT_TRY(rt_rule_filter(stage->parent, opts->include, opts->exclude, stage, err));
    }
    for (const char *const *rule = opts->rename; has_items(rule); rule++) {
        RT_TRY(next_stage(out, &stage, err));
        RT_TRY(rt_rule_rename(stage->parent, *rule, stage, err));
    }
    if (opts->dtype) {
        RT_TRY(next_stage(out, &stage, err));
        RT_TRY(rt_rule_cast(stage->parent, opts->dtype, opts->keep_dtype, stage, err));
    }
    return rt_catalog_check_expansion(out->result, err);
}

void rt_rewrite_free(rt_rewrite *rewrite)
{
    for (size_t i = rewrite->stages.count; i--;)
        rt_catalog_free(rewrite->stages.items[i]);
    free((void *)rewrite->stages.items);
}
