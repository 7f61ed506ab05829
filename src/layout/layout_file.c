/* Reads the layout file that docs/layout.md describes. Each message gains its key on the way out.
 */
#include "layout/layout.h"

#include "base/json.h"
#include "base/names.h"

#include <string.h>

static rt_status read_mesh(rt_layout *layout, json_t *mesh, rt_error *err)
{
    if (!json_object_size(mesh))
        return rt_fail(err, RT_ERR_FORMAT,
                       "mesh: must name each axis and its size, as in \"mesh\": {\"tp\": 4}");
    for (void *at = json_object_iter(mesh); at; at = json_object_iter_next(mesh, at)) {
        const char *name = json_object_iter_key(at);
        rt_status status =
            rt_layout_add_axis(layout, name, json_integer_value(json_object_iter_value(at)), err);
        if (status != RT_OK) {
            rt_error_prefix(err, "mesh.%s: ", name);
            return status;
        }
    }
    return RT_OK;
}

/* `used` has a bit for each axis that the rule has named: naming one twice would lose data. */
static rt_status read_axis(const rt_layout *layout, const json_t *json, unsigned *used,
                           rt_axis *out, rt_error *err)
{
    const char *name = json_string_value(json);
    if (!name)
        return rt_fail(err, RT_ERR_FORMAT, "must be null, an axis of the mesh, or a list of axes");
    rt_suggestion suggestion = {.wanted = name};
    for (int i = 0; i < layout->axis_count; i++) {
        rt_suggestion_offer(&suggestion, layout->axes[i].name);
        if (strcmp(layout->axes[i].name, name) != 0)
            continue;
        if (*used & 1u << i)
            return rt_fail(err, RT_ERR_FORMAT, "axis '%s' is used twice in one rule", name);
        *used |= 1u << i;
        *out = layout->axes[i];
        return RT_OK;
    }
    rt_error_set(err, RT_ERR_FORMAT, "the mesh has no axis '%s'", name);
    for (int i = 0; i < layout->axis_count; i++)
        rt_error_append(err, "%s%s", i ? ", " : ", only ", layout->axes[i].name);
    rt_suggestion_append(&suggestion, err);
    return RT_ERR_FORMAT;
}

static rt_status read_split(rt_layout *layout, const json_t *json, unsigned *used, rt_split *out,
                            rt_error *err)
{
    size_t count = json_is_array(json) ? json_array_size(json) : !json_is_null(json);
    rt_axis *axes = rt_arena_alloc(&layout->arena, count, sizeof *axes, err);
    if (!axes)
        return RT_ERR_NOMEM;
    for (size_t i = 0; i < count; i++)
        RT_TRY(read_axis(layout, json_is_array(json) ? json_array_get(json, i) : json, used,
                         &axes[i], err));
    *out = (rt_split){axes, (int)count};
    return RT_OK;
}

static rt_status read_splits(rt_layout *layout, const json_t *list, rt_layout_rule *rule,
                             rt_error *err)
{
    size_t count = json_array_size(list);
    if (!json_is_array(list) || count > RT_MAX_DIMS)
        return rt_fail(err, RT_ERR_FORMAT,
                       "split: must be a list with an item for each leading dimension, as in "
                       "[null, \"tp\"]");
    rt_split *splits = rt_arena_alloc(&layout->arena, count, sizeof *splits, err);
    if (!splits)
        return RT_ERR_NOMEM;
    unsigned used = 0;
    for (size_t d = 0; d < count; d++) {
        rt_status status = read_split(layout, json_array_get(list, d), &used, &splits[d], err);
        if (status != RT_OK) {
            rt_error_prefix(err, "split[%zu]: ", d);
            return status;
        }
    }
    rule->splits = splits;
    rule->split_count = (int)count;
    return RT_OK;
}

static rt_status read_rule(rt_layout *layout, json_t *json, rt_error *err)
{
    static const char *const keys[] = {"match", "split", NULL};
    if (!json_is_object(json))
        return rt_fail(err, RT_ERR_FORMAT, "must be an object with \"match\" and \"split\"");
    RT_TRY(rt_json_check_keys(json, keys, err));

    const char *match = json_string_value(json_object_get(json, "match"));
    if (!match)
        return rt_fail(err, RT_ERR_FORMAT, "match: must be a pattern, as in \"*.weight\"");
    rt_layout_rule rule = {.match = rt_arena_text(&layout->arena, match, strlen(match), err)};
    if (!rule.match)
        return RT_ERR_NOMEM;
    RT_TRY(read_splits(layout, json_object_get(json, "split"), &rule, err));
    return rt_list_push(&layout->rules, rule, err);
}

static rt_status read_layout(rt_layout *layout, json_t *json, rt_error *err)
{
    static const char *const keys[] = {"mesh", "tensors", "version", "comment", NULL};
    if (!json_is_object(json))
        return rt_fail(err, RT_ERR_FORMAT, "a layout is an object with \"mesh\" and \"tensors\"");
    const json_t *version = json_object_get(json, "version");
    if (version && json_integer_value(version) != 1)
        return rt_fail(err, RT_ERR_UNSUPPORTED, "version: this retensor reads version 1 only");
    RT_TRY(rt_json_check_keys(json, keys, err));
    RT_TRY(read_mesh(layout, json_object_get(json, "mesh"), err));

    const json_t *rules = json_object_get(json, "tensors");
    if (rules && !json_is_array(rules))
        return rt_fail(err, RT_ERR_FORMAT, "tensors: must be a list of rules");
    for (size_t i = 0; i < json_array_size(rules); i++) {
        rt_status status = read_rule(layout, json_array_get(rules, i), err);
        if (status != RT_OK) {
            rt_error_prefix(err, "tensors[%zu]: ", i);
            return status;
        }
    }
    return RT_OK;
}

/* Takes over the reference to `json`. */
static rt_status layout_from_json(const char *origin, json_t *json, rt_layout **out, rt_error *err)
{
    rt_status status = rt_layout_new(origin, out, err);
    if (status == RT_OK)
        status = read_layout(*out, json, err);
    if (status != RT_OK) {
        rt_error_prefix(err, "%s: ", origin);
        rt_layout_free(*out);
        *out = NULL;
    }
    json_decref(json);
    return status;
}

rt_status rt_layout_open(const char *path, rt_layout **out, rt_error *err)
{
    if (!path || !out)
        return rt_fail(err, RT_ERR_ARG, "rt_layout_open: an argument is NULL");
    *out = NULL;
    json_t *json;
    RT_TRY(rt_json_load(path, &json, err));
    return layout_from_json(path, json, out, err);
}

rt_status rt_layout_parse(const char *text, size_t size, rt_layout **out, rt_error *err)
{
    if (!text || !out)
        return rt_fail(err, RT_ERR_ARG, "rt_layout_parse: an argument is NULL");
    *out = NULL;
    json_t *json;
    RT_TRY(rt_json_parse("layout", text, size, &json, err));
    return layout_from_json("layout", json, out, err);
}
