/* Reads MindSpore's strategy files. The JSON form has the same fields as the protobuf one:
 *
 *   file      1: a save counter   2: operator, repeated   3: item, repeated
 *   operator  1: name   2: { 1: stage, 2: its split counts }
 *   item      1: name, or "STAGE-name" where stages were merged   2: layout
 *   layout    1: dev_matrix   2: tensor_map   3: param_split_shape   4: indices_offset
 *             5: field   6: opt_weight_shard_step   7: opt_weight_shard_size
 *
 * Fields 1 to 4 of a layout are repeated wrappers, { 1: integer, repeated }. Several wrappers make
 * a tensor_map of tuples, in which empty ones do not count; of the others only the first counts. */
#include "layout/readers.h"

#include "containers/protobuf.h"

#include <string.h>

#define NO_STAGE (-1)
#define JSON_ITEMS "parallel_layout_item"

/* The step follows from the map, so it matters only in that 0 turns optimizer shards off. */
static rt_status add_item(rt_layout *layout, rt_strategy_item item, int64_t shard_step,
                          rt_error *err)
{
    size_t digits = strspn(item.name, "0123456789");
    item.stage = NO_STAGE;
    if (digits && item.name[digits] == '-') {
        item.stage = strtoll(item.name, NULL, 10);
        item.name += digits + 1;
    }
    if (!shard_step)
        item.opt_weight_shard_size = 0;
    return rt_strategy_add(layout, &item, err);
}

static void settle_stages(rt_layout *layout, size_t first, int64_t stage)
{
    for (size_t i = first; i < layout->items.count; i++) {
        if (layout->items.items[i].stage == NO_STAGE)
            layout->items.items[i].stage = stage;
    }
}

/* The integers of all wrappers of one field, and how many each wrapper had. */
typedef struct wrappers {
    rt_wire_integers values, sizes;
} wrappers;

typedef struct reader {
    rt_layout *layout;
    int64_t stage;
    bool has_operator;
    /* The item in hand. */
    rt_strategy_item item;
    int64_t shard_step;
    wrappers lists[3]; /* By field number, from 1. */
    rt_arena names;
} reader;

static rt_status visit_wrapper(void *values, const rt_wire_field *field, rt_error *err)
{
    return field->number == 1 ? rt_wire_get_integers(field, values, err) : RT_OK;
}

static rt_status read_wrapper(wrappers *list, const rt_wire_field *field, rt_error *err)
{
    size_t before = list->values.count;
    RT_TRY(rt_wire_enter(field, visit_wrapper, &list->values, err));
    return rt_list_push(&list->sizes, (int64_t)(list->values.count - before), err);
}

static rt_status visit_layout(void *context, const rt_wire_field *field, rt_error *err)
{
    reader *in = context;
    switch (field->number) {
    case 1:
    case 2:
    case 3:
        return read_wrapper(&in->lists[field->number - 1], field, err);
    case 5:
        return rt_wire_get_integer(field, &in->item.field, err);
    case 6:
        return rt_wire_get_integer(field, &in->shard_step, err);
    case 7:
        return rt_wire_get_integer(field, &in->item.opt_weight_shard_size, err);
    default:
        return RT_OK;
    }
}

static rt_status visit_item(void *context, const rt_wire_field *field, rt_error *err)
{
    reader *in = context;
    if (field->number == 1)
        return rt_wire_get_string(field, &in->names, &in->item.name, err);
    return field->number == 2 ? rt_wire_enter(field, visit_layout, in, err) : RT_OK;
}

static rt_ints first_wrapper(const wrappers *list)
{
    return (rt_ints){list->values.items, list->sizes.count ? (size_t)list->sizes.items[0] : 0};
}

static rt_ints tuple_sizes(wrappers *map)
{
    size_t kept = 0;
    for (size_t i = 0; map->sizes.count > 1 && i < map->sizes.count; i++) {
        if (map->sizes.items[i])
            map->sizes.items[kept++] = map->sizes.items[i];
    }
    return (rt_ints){map->sizes.items, kept};
}

static rt_status read_item(reader *in, const rt_wire_field *field, rt_error *err)
{
    in->item = (rt_strategy_item){.name = ""};
    in->shard_step = 0;
    for (size_t i = 0; i < RT_COUNT_OF(in->lists); i++)
        in->lists[i].values.count = in->lists[i].sizes.count = 0;
    RT_TRY(rt_wire_enter(field, visit_item, in, err));

    wrappers *map = &in->lists[1];
    in->item.dev_mat = first_wrapper(&in->lists[0]);
    in->item.tensor_map = (rt_ints){map->values.items, map->values.count};
    in->item.tuple_sizes = tuple_sizes(map);
    in->item.param_split_shape = first_wrapper(&in->lists[2]);
    return add_item(in->layout, in->item, in->shard_step, err);
}

static rt_status visit_operator_splits(void *stage, const rt_wire_field *field, rt_error *err)
{
    return field->number == 1 ? rt_wire_get_integer(field, stage, err) : RT_OK;
}

static rt_status visit_operator(void *stage, const rt_wire_field *field, rt_error *err)
{
    return field->number == 2 ? rt_wire_enter(field, visit_operator_splits, stage, err) : RT_OK;
}

static rt_status visit_file(void *context, const rt_wire_field *field, rt_error *err)
{
    reader *in = context;
    if (field->number == 3)
        return read_item(in, field, err);
    if (field->number != 2 || in->has_operator)
        return RT_OK;
    in->has_operator = true;
    return rt_wire_enter(field, visit_operator, &in->stage, err);
}

rt_status rt_strategy_read_protobuf(rt_layout *layout, const char *origin, const char *bytes,
                                    size_t size, bool one_of_several, rt_error *err)
{
    rt_wire_source source;
    reader in = {layout};
    size_t first = layout->items.count;
    rt_status status =
        rt_wire_each(rt_wire_in_memory(&source, origin, bytes, size), visit_file, &in, err);
    settle_stages(layout, first, one_of_several ? in.stage : 0);
    for (size_t i = 0; i < RT_COUNT_OF(in.lists); i++) {
        free(in.lists[i].values.items);
        free(in.lists[i].sizes.items);
    }
    rt_arena_free(&in.names);
    return status;
}

/* A missing key reads as 0. */
static rt_status get_integer(const json_t *object, const char *key, int64_t *out, rt_error *err)
{
    const json_t *json = json_object_get(object, key);
    *out = json_integer_value(json);
    return !json || json_is_integer(json)
               ? RT_OK
               : rt_fail(err, RT_ERR_FORMAT, "%s: must be a whole number", key);
}

static size_t member_count(const json_t *json)
{
    return json_is_array(json) ? json_array_size(json) : 1;
}

/* Reads a list of integers. With `tuples`, any of them may be a list itself. */
static rt_status get_ints(const json_t *object, const char *key, rt_arena *arena, rt_ints *out,
                          rt_ints *tuples, rt_error *err)
{
    const json_t *list = json_object_get(object, key);
    size_t count = json_array_size(list), total = 0;
    for (size_t i = 0; i < count; i++)
        total += member_count(json_array_get(list, i));
    int64_t *values = rt_arena_alloc(arena, total + count, sizeof *values, err);
    if (!values)
        return RT_ERR_NOMEM;
    int64_t *sizes = values + total;
    *out = (rt_ints){values, total};

    bool valid = !list || json_is_array(list);
    for (size_t i = 0; i < count; i++) {
        const json_t *item = json_array_get(list, i);
        bool is_tuple = tuples && json_is_array(item);
        sizes[i] = (int64_t)member_count(item);
        if (is_tuple)
            *tuples = (rt_ints){sizes, count};
        valid &= is_tuple || json_is_integer(item);
        for (size_t m = 0; valid && m < member_count(item); m++) {
            const json_t *member = is_tuple ? json_array_get(item, m) : item;
            valid = json_is_integer(member);
            *values++ = json_integer_value(member);
        }
    }
    return valid ? RT_OK : rt_fail(err, RT_ERR_FORMAT, "%s: must be a list of whole numbers", key);
}

rt_status rt_strategy_item_from_json(const json_t *json, const char *dev_mat_key, rt_arena *arena,
                                     rt_strategy_item *item, rt_error *err)
{
    RT_TRY(get_ints(json, dev_mat_key, arena, &item->dev_mat, NULL, err));
    RT_TRY(get_ints(json, "tensor_map", arena, &item->tensor_map, &item->tuple_sizes, err));
    RT_TRY(get_ints(json, "param_split_shape", arena, &item->param_split_shape, NULL, err));
    RT_TRY(get_integer(json, "field", &item->field, err));
    return get_integer(json, "opt_weight_shard_size", &item->opt_weight_shard_size, err);
}

static rt_status read_json_item(rt_layout *layout, const char *name, const json_t *json,
                                rt_arena *scratch, rt_error *err)
{
    rt_strategy_item item = {.name = name};
    int64_t shard_step;
    if (!json_object_get(json, "dev_matrix") || !json_object_get(json, "tensor_map"))
        return rt_fail(err, RT_ERR_FORMAT, "needs a \"dev_matrix\" and a \"tensor_map\"");
    RT_TRY(rt_strategy_item_from_json(json, "dev_matrix", scratch, &item, err));
    RT_TRY(get_integer(json, "opt_weight_shard_step", &shard_step, err));
    return add_item(layout, item, shard_step, err);
}

bool rt_strategy_is_json(const json_t *json)
{
    return json_object_get(json, JSON_ITEMS) || json_object_get(json, "parallel_strategy_item");
}

rt_status rt_strategy_read_json(rt_layout *layout, json_t *json, bool one_of_several, rt_error *err)
{
    json_t *items = json_object_get(json, JSON_ITEMS);
    size_t first = layout->items.count;
    for (void *at = json_object_iter(items); at; at = json_object_iter_next(items, at)) {
        const char *name = json_object_iter_key(at);
        rt_arena scratch = {0};
        rt_status status = read_json_item(layout, name, json_object_iter_value(at), &scratch, err);
        rt_arena_free(&scratch);
        if (status != RT_OK) {
            rt_error_prefix(err, "tensor '%s': ", name);
            return status;
        }
    }
    int64_t stage = 0;
    void *first_operator = json_object_iter(json_object_get(json, "parallel_strategy_item"));
    if (one_of_several && first_operator)
        RT_TRY(get_integer(json_object_iter_value(first_operator), "stage", &stage, err));
    settle_stages(layout, first, stage);
    return RT_OK;
}
