#include "formats/torch/survey.h"

#include "base/numbers.h"
#include "formats/torch/internal.h"

#define BUDGET_PER_BYTE 64
#define LEAST_BUDGET (4 * RT_MIB)

/* What a node is, or holds through containers that the walk could enter. */
enum {
    HOLDS_TENSOR = 1 << 0,
    HOLDS_DICT = 1 << 1, /* Through lists only. */
    HAS_ODD_KEY = 1 << 2,
    IS_MODULE = 1 << 3
};

/* A map holds pointers, so a node's flags are kept as a position in this. */
static const char flag_sets[1 << 4];

static rt_status probe(rt_survey *survey, const rt_node *node, size_t depth, unsigned *flags,
                       rt_error *err);

void rt_survey_init(rt_survey *survey, const char *path, uint64_t pickle_size)
{
    *survey = (rt_survey){path, LEAST_BUDGET + BUDGET_PER_BYTE * pickle_size};
}

void rt_survey_free(rt_survey *survey)
{
    rt_map_free(&survey->findings);
}

rt_status rt_survey_spend(rt_survey *survey, uint64_t cost, rt_error *err)
{
    if (cost > survey->budget)
        return rt_fail(err, RT_ERR_LIMIT,
                       "%s: shared containers repeat so often that their names exceed the limit of "
                       "%d times the pickle's size",
                       survey->path, BUDGET_PER_BYTE);
    survey->budget -= cost;
    return RT_OK;
}

bool rt_is_plain_key(const rt_node *key)
{
    return key->kind == RT_NODE_INTEGER || rt_node_text(key);
}

/* A named tuple is made by __new__ from its items, and has no state. */
const rt_node *rt_survey_items(const rt_node *node)
{
    if (node->kind != RT_NODE_OBJECT)
        return node->kind == RT_NODE_LIST || node->kind == RT_NODE_TUPLE ? node : NULL;
    const rt_object *object = node->object;
    return object->list ? object->list : object->is_new && !object->state ? object->args : NULL;
}

static rt_status probe_dict(rt_survey *survey, const rt_node *dict, size_t depth, unsigned *flags,
                            rt_error *err)
{
    *flags = HOLDS_DICT;
    for (size_t i = 0; i < dict->count; i += 2) {
        unsigned inner;
        RT_TRY(rt_survey_spend(survey, dict->items[i]->count, err));
        RT_TRY(probe(survey, dict->items[i + 1], depth + 1, &inner, err));
        *flags |= (inner & HOLDS_TENSOR) | (rt_is_plain_key(dict->items[i]) ? 0 : HAS_ODD_KEY);
    }
    return RT_OK;
}

static rt_status probe_items(rt_survey *survey, const rt_node *node, size_t depth, unsigned *flags,
                             rt_error *err)
{
    const rt_node *items = rt_survey_items(node);
    unsigned inherited = HOLDS_TENSOR | (node->kind == RT_NODE_LIST ? HOLDS_DICT : 0);
    RT_TRY(rt_survey_spend(survey, items->count, err));
    for (size_t i = 0; i < items->count; i++) {
        unsigned inner;
        RT_TRY(probe(survey, items->items[i], depth + 1, &inner, err));
        *flags |= inner & inherited;
    }
    return RT_OK;
}

static rt_status probe_afresh(rt_survey *survey, const rt_node *node, size_t depth, unsigned *flags,
                              rt_error *err)
{
    if (rt_node_dict(node))
        return probe_dict(survey, rt_node_dict(node), depth, flags, err);
    if (rt_survey_items(node))
        return probe_items(survey, node, depth, flags, err);
    const rt_node *state = rt_node_state(node);
    RT_TRY(rt_survey_spend(survey, rt_node_pair_count(state), err));
    if (rt_node_dict(rt_node_get(state, "_parameters")) &&
        rt_node_dict(rt_node_get(state, "_modules")))
        *flags = IS_MODULE | HOLDS_TENSOR;
    return RT_OK;
}

static rt_status probe(rt_survey *survey, const rt_node *node, size_t depth, unsigned *flags,
                       rt_error *err)
{
    *flags = rt_torch_is_tensor(node) ? HOLDS_TENSOR : 0;
    if (*flags || node->kind < RT_NODE_TUPLE)
        return RT_OK;
    if (depth >= RT_TORCH_MAX_DEPTH)
        return rt_fail(err, RT_ERR_LIMIT, "%s: containers are nested deeper than the limit of %d",
                       survey->path, RT_TORCH_MAX_DEPTH);
    const char *known = rt_map_get_address(&survey->findings, node);
    if (known) {
        *flags = (unsigned)(known - flag_sets);
        return RT_OK;
    }
    /* Until it is known, a node holds nothing; that ends any cycle through it. */
    RT_TRY(rt_map_put_address(&survey->findings, node, (void *)flag_sets, err));
    RT_TRY(probe_afresh(survey, node, depth, flags, err));
    return rt_map_put_address(&survey->findings, node, (void *)&flag_sets[*flags], err);
}

rt_status rt_survey_role(rt_survey *survey, const rt_node *node, size_t depth, rt_role *out,
                         rt_error *err)
{
    unsigned flags;
    RT_TRY(probe(survey, node, depth, &flags, err));
    if (rt_torch_is_tensor(node))
        *out = RT_ROLE_TENSOR;
    else if (flags & IS_MODULE)
        *out = RT_ROLE_MODULE;
    else if (!flags || (flags & HAS_ODD_KEY && !(flags & HOLDS_TENSOR)))
        *out = RT_ROLE_VALUE;
    else if (rt_node_dict(node))
        *out = RT_ROLE_DICT;
    else
        *out = rt_survey_items(node)->kind == RT_NODE_LIST ? RT_ROLE_LIST : RT_ROLE_TUPLE;
    return RT_OK;
}
