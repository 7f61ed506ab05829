/* The cast rule. */
#include "catalog/rules.h"

#include "base/names.h"
#include "catalog/config.h"

#include <string.h>

static bool is_cast_target(rt_dtype dtype)
{
    return dtype == RT_F64 || dtype == RT_F32 || dtype == RT_F16 || dtype == RT_BF16 ||
           dtype == RT_F8_E4M3 || dtype == RT_F8_E5M2;
}

rt_status rt_catalog_find_scale(const rt_catalog *catalog, const char *name, const rt_entry **scale,
                                rt_error *err)
{
    static const char *const endings[] = {"_scale_inv", "_scale", "_scales", ".scale", ".absmax"};
    static const char *const siblings[] = {"scale", "scales", "scale_weight", "weight_scale"};
    const char *last_dot = strrchr(name, '.');
    int stem_length = last_dot ? (int)(last_dot - name) + 1 : 0;
    rt_text candidate = {0};
    *scale = NULL;
    for (size_t i = 0; !*scale && i < RT_COUNT_OF(endings) + RT_COUNT_OF(siblings); i++) {
        candidate.size = 0;
        if (i < RT_COUNT_OF(endings))
            rt_text_format(&candidate, "%s%s", name, endings[i]);
        else
            rt_text_format(&candidate, "%.*s%s", stem_length, name,
                           siblings[i - RT_COUNT_OF(endings)]);
        if (!candidate.failed && strcmp(candidate.bytes, name) != 0)
            *scale = rt_catalog_find(catalog, candidate.bytes);
    }
    rt_status status = rt_text_status(&candidate, err);
    rt_text_free(&candidate);
    return status;
}

/* Earlier rules may have dropped or renamed a scale, so the source itself is searched. */
static rt_status refuse_scaled(const rt_catalog *source, const rt_entry *entry, rt_error *err)
{
    const rt_entry *scale;
    RT_TRY(rt_catalog_find_scale(source, entry->label.name, &scale, err));
    if (!scale)
        return RT_OK;
    rt_error_set(
        err, RT_ERR_UNSUPPORTED,
        "is quantised, and a cast without its scale '%s' would give wrong values; leave it "
        "as it is with --keep-dtype",
        scale->label.name);
    rt_entry_blame(entry, err);
    return RT_ERR_UNSUPPORTED;
}

/* Rules share pieces, so a narrow tensor that is to be cast is known again by their address. */
static rt_status check_quantised(const rt_catalog *out, rt_map *narrow, rt_error *err)
{
    for (size_t i = 0; i < out->entries.count; i++) {
        rt_entry *entry = out->entries.items[i];
        if (entry->cast_to && entry->piece_count && rt_dtype_bits(entry->dtype) <= 8)
            RT_TRY(rt_map_put_address(narrow, entry->pieces, entry, err));
    }
    for (const rt_catalog *stage = out->parent; narrow->count && stage; stage = stage->parent) {
        for (size_t i = 0; i < stage->entries.count; i++) {
            const rt_entry *entry = stage->entries.items[i];
            if (entry->piece_count && rt_map_get_address(narrow, entry->pieces))
                RT_TRY(refuse_scaled(stage, entry, err));
        }
    }
    return RT_OK;
}

static rt_status mark(rt_entry *entry, rt_dtype dtype, rt_error *err)
{
    if (!rt_dtype_is_packed(entry->dtype)) {
        entry->cast_to = dtype;
        return RT_OK;
    }
    rt_error_set(err, RT_ERR_UNSUPPORTED,
                 "%s values are quantised, and mean nothing without their scales; leave them as "
                 "they are with --keep-dtype",
                 rt_dtype_name(entry->dtype));
    rt_entry_blame(entry, err);
    return RT_ERR_UNSUPPORTED;
}

rt_status rt_rule_cast(const rt_catalog *in, rt_dtype dtype, const char *const *keep,
                       rt_catalog *out, rt_error *err)
{
    if (!is_cast_target(dtype))
        return rt_fail(err, RT_ERR_ARG,
                       "--dtype must be f64, f32, f16, bf16, e4m3fn or e5m2, not %s",
                       rt_dtype_name(dtype) ? rt_dtype_name(dtype) : "an unknown type");
    RT_TRY(rt_rule_check_globs(in, "--keep-dtype", keep, err));
    RT_TRY(rt_rule_relabel(in, NULL, NULL, out, err));
    for (size_t i = 0; i < out->entries.count; i++) {
        rt_entry *entry = out->entries.items[i];
        if (rt_dtype_is_float(entry->dtype) && entry->dtype != dtype &&
            !rt_any_glob_matches(keep, entry->label.name))
            RT_TRY(mark(entry, dtype, err));
    }
    rt_map narrow = {0};
    rt_status status = check_quantised(out, &narrow, err);
    rt_map_free(&narrow);
    return status == RT_OK ? rt_config_set_dtype(out, dtype, err) : status;
}
