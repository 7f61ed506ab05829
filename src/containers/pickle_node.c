/* Reading a pickle's graph. */
#include "containers/pickle.h"

#include "base/limit.h"
#include "base/numbers.h"

#include <limits.h>
#include <string.h>

static const rt_object *object_of(const rt_node *node)
{
    return rt_node_is(node, RT_NODE_OBJECT) ? node->object : NULL;
}

const char *rt_node_text(const rt_node *node)
{
    if (!rt_node_is(node, RT_NODE_TEXT))
        return NULL;
    uint64_t longest = rt_limit(RT_LIMIT_NAME);
    size_t length = RT_MIN(node->count, RT_MAX(longest, PATH_MAX) + 1);
    const char *text = node->bytes + node->count - length;
    return strlen(text) == length ? text : NULL;
}

bool rt_node_integer(const rt_node *node, int64_t *out)
{
    if (object_of(node) && node->object->args->count == 1)
        node = rt_node_argument(node, 0);
    if (!rt_node_is(node, RT_NODE_INTEGER))
        return false;
    *out = node->integer;
    return true;
}

const char *rt_node_class(const rt_node *node)
{
    if (object_of(node))
        node = node->object->callee;
    return rt_node_is(node, RT_NODE_GLOBAL) ? node->bytes : NULL;
}

bool rt_node_class_is(const rt_node *node, const char *name)
{
    const char *full = rt_node_class(node);
    if (!full || strlen(full) < strlen(name))
        return false;
    const char *tail = full + strlen(full) - strlen(name);
    return strcmp(tail, name) == 0 && (tail == full || tail[-1] == '.');
}

const rt_node *rt_node_argument(const rt_node *node, size_t index)
{
    const rt_node *args = object_of(node) ? node->object->args : NULL;
    return args && index < args->count ? args->items[index] : NULL;
}

static const rt_node *sequence_of(const rt_node *node)
{
    if (object_of(node))
        node =
            rt_node_class_is(node, "torch.Size") ? rt_node_argument(node, 0) : node->object->list;
    return node && node->kind >= RT_NODE_TUPLE && node->kind <= RT_NODE_FROZENSET ? node : NULL;
}

size_t rt_node_length(const rt_node *node)
{
    node = sequence_of(node);
    return node ? node->count : 0;
}

const rt_node *rt_node_item(const rt_node *node, size_t index)
{
    node = sequence_of(node);
    return node && index < node->count ? node->items[index] : NULL;
}

int rt_node_sizes(const rt_node *node, int limit, int64_t *out)
{
    node = sequence_of(node);
    if (!node || node->count > (uint32_t)limit)
        return -1;
    for (uint32_t i = 0; i < node->count; i++) {
        if (node->items[i]->kind != RT_NODE_INTEGER || node->items[i]->integer < 0)
            return -1;
        out[i] = node->items[i]->integer;
    }
    return (int)node->count;
}

const rt_node *rt_node_dict(const rt_node *node)
{
    static const rt_node empty = {RT_NODE_DICT};
    if (!object_of(node))
        return rt_node_is(node, RT_NODE_DICT) ? node : NULL;
    if (node->object->dict)
        return node->object->dict;
    bool is_known = rt_node_class_is(node, "collections.OrderedDict") ||
                    rt_node_class_is(node, "collections.defaultdict");
    return is_known ? &empty : NULL;
}

size_t rt_node_pair_count(const rt_node *node)
{
    node = rt_node_dict(node);
    return node ? node->count / 2 : 0;
}

const rt_node *rt_node_key(const rt_node *node, size_t index)
{
    return index < rt_node_pair_count(node) ? rt_node_dict(node)->items[2 * index] : NULL;
}

const rt_node *rt_node_value(const rt_node *node, size_t index)
{
    return index < rt_node_pair_count(node) ? rt_node_dict(node)->items[2 * index + 1] : NULL;
}

/* From the end, since the last value that a key was given stands. */
const rt_node *rt_node_get(const rt_node *node, const char *key)
{
    size_t length = strlen(key);
    node = rt_node_dict(node);
    for (size_t i = node ? node->count : 0; i; i -= 2) {
        const rt_node *own = node->items[i - 2];
        if (own->kind == RT_NODE_TEXT && own->count == length && !memcmp(own->bytes, key, length))
            return node->items[i - 1];
    }
    return NULL;
}

const rt_node *rt_node_state(const rt_node *node)
{
    return object_of(node) ? node->object->state : NULL;
}

static const rt_node *field_in(const rt_node *dict, const char *name)
{
    return rt_node_pair_count(dict) <= RT_MAX_FIELDS ? rt_node_get(dict, name) : NULL;
}

const rt_node *rt_node_field(const rt_node *node, const char *name)
{
    const rt_node *state = object_of(node) ? node->object->state : node;
    if (!rt_node_is(state, RT_NODE_TUPLE) || state->count != 2)
        return field_in(state, name);
    const rt_node *slot = field_in(state->items[1], name);
    return slot ? slot : field_in(state->items[0], name);
}

typedef struct search {
    rt_map *seen;
    RT_LIST(const rt_node *) waiting;
} search;

static rt_status offer(search *job, const rt_node *const *nodes, size_t count, rt_error *err)
{
    for (size_t i = 0; i < count; i++) {
        const rt_node *node = nodes[i];
        if (!node || node->kind < RT_NODE_TUPLE || rt_map_get_address(job->seen, node))
            continue;
        RT_TRY(rt_map_put_address(job->seen, node, (void *)node, err));
        RT_TRY(rt_list_push(&job->waiting, node, err));
    }
    return RT_OK;
}

static rt_status offer_children(search *job, const rt_node *node, rt_error *err)
{
    if (node->kind == RT_NODE_PERSISTENT)
        return offer(job, &node->id, 1, err);
    if (node->kind != RT_NODE_OBJECT)
        return offer(job, node->items, node->count, err);
    const rt_object *object = node->object;
    const rt_node *parts[] = {object->callee, object->args, object->state, object->dict,
                              object->list};
    return offer(job, parts, RT_COUNT_OF(parts), err);
}

rt_status rt_node_search(const rt_node *start, rt_map *seen, rt_node_visitor visit, void *context,
                         rt_error *err)
{
    search job = {seen};
    rt_status status = offer(&job, &start, 1, err);
    while (status == RT_OK && job.waiting.count) {
        const rt_node *node = job.waiting.items[--job.waiting.count];
        bool enter = true;
        status = visit(context, node, &enter, err);
        if (status == RT_OK && enter)
            status = offer_children(&job, node, err);
    }
    free((void *)job.waiting.items);
    return status;
}
