/* Flattening, unflattening and mapping: each copies a tree, and replaces some nodes on the way. */
#include "tree/tree.h"

#include "base/memory.h"

typedef struct rebuilding {
    const rt_tree *root;
    rt_tree_condition condition;
    const char *accepted;
    rt_tree_fn replace;
    void *context;
} rebuilding;

static rt_status replace_node(const rebuilding *job, const rt_tree *node, rt_tree **out,
                              rt_error *err)
{
    rt_error cause = rt_callback_error();
    rt_tree *result = NULL;
    rt_status status = job->replace(job->context, &node, &result, &cause);
    if (status == RT_OK && (!result || result->info.parent || result == job->root))
        status = rt_fail(&cause, RT_ERR_ARG, "the callback must give a new root");
    if (rt_error_pass_on(status, &cause, err) == RT_OK)
        *out = result;
    else
        rt_tree_blame(job->root, node, err);
    return status;
}

static rt_status refuse_leaf(const rebuilding *job, const rt_tree *node, rt_error *err)
{
    rt_error_set(err, RT_ERR_ARG, "cannot process an object of type %s", node->type_name);
    if (job->accepted)
        rt_error_append(err, "; accepted types: %s, or lists, tuples and dicts of them",
                        job->accepted);
    rt_tree_blame(job->root, node, err);
    return RT_ERR_ARG;
}

/* On failure, `*out` is NULL. */
static rt_status rebuild(const rebuilding *job, const rt_tree *node, rt_tree **out, rt_error *err)
{
    *out = NULL;
    if (job->condition(job->context, node))
        return replace_node(job, node, out, err);
    if (rt_tree_is_slot(node))
        return refuse_leaf(job, node, err);
    rt_status status = rt_tree_new(node->info.kind, node->type_name, out, err);
    for (size_t i = 0; status == RT_OK && i < node->info.child_count; i++) {
        rt_tree *child;
        status = rebuild(job, node->children[i], &child, err);
        if (status == RT_OK)
            status = rt_tree_add_like(*out, node->children[i], child, err);
        if (status != RT_OK)
            rt_tree_free(child);
    }
    if (status != RT_OK) {
        rt_tree_free(*out);
        *out = NULL;
    }
    return status;
}

rt_status rt_tree_nested_map(const rt_tree *tree, rt_tree_condition condition, const char *accepted,
                             rt_tree_fn fn, void *context, rt_tree **out, rt_error *err)
{
    RT_TRY(rt_clear_output(out, err));
    if (!tree || !condition || !fn)
        return rt_fail(err, RT_ERR_ARG, "rt_tree_nested_map: an argument is NULL");
    return rebuild(&(rebuilding){tree, condition, accepted, fn, context}, tree, out, err);
}

static bool is_slot(void *context, const rt_tree *node)
{
    (void)context;
    return rt_tree_is_slot(node);
}

static rt_status replace_slots(const rt_tree *tree, rt_tree_fn fn, void *context, rt_tree **out,
                               rt_error *err)
{
    return rebuild(&(rebuilding){tree, is_slot, NULL, fn, context}, tree, out, err);
}

static rt_status make_hole(void *context, const rt_tree *const *nodes, rt_tree **out, rt_error *err)
{
    (void)context, (void)nodes;
    return rt_tree_new(RT_TREE_HOLE, NULL, out, err);
}

static rt_status refuse_holes(const rt_tree *tree, rt_error *err)
{
    for (const rt_tree *node = NULL; (node = rt_tree_next_leaf(tree, node));) {
        if (node->info.kind == RT_TREE_HOLE) {
            rt_error_set(err, RT_ERR_ARG, "a hole has no leaf to flatten");
            rt_tree_blame(tree, node, err);
            return RT_ERR_ARG;
        }
    }
    return RT_OK;
}

rt_status rt_tree_flatten(const rt_tree *tree, const rt_leaf *extra, size_t extra_count,
                          rt_leaf *leaves, size_t capacity, rt_tree **structure, rt_error *err)
{
    if (structure)
        *structure = NULL;
    if (!tree || (extra_count && !extra) || (capacity && !leaves))
        return rt_fail(err, RT_ERR_ARG, "rt_tree_flatten: an argument is NULL");
    size_t own_count = tree->info.leaf_count;
    if (capacity < own_count || capacity - own_count < extra_count)
        return rt_fail(err, RT_ERR_ARG, "%zu leaves and %zu extra ones do not fit in %zu",
                       own_count, extra_count, capacity);
    RT_TRY(refuse_holes(tree, err));
    if (structure)
        RT_TRY(replace_slots(tree, make_hole, NULL, structure, err));
    const rt_tree *node = NULL;
    for (size_t i = 0; i < own_count; i++) {
        node = rt_tree_next_leaf(tree, node);
        leaves[i] = node->info.leaf;
    }
    for (size_t i = 0; i < extra_count; i++)
        leaves[own_count + i] = extra[i];
    return RT_OK;
}

static rt_status take_leaf(void *cursor, const rt_tree *const *nodes, rt_tree **out, rt_error *err)
{
    (void)nodes;
    const rt_leaf **next = cursor;
    return rt_tree_new_leaf(*(*next)++, out, err);
}

rt_status rt_tree_unflatten(const rt_tree *structure, const rt_leaf *leaves, size_t count,
                            size_t *used, rt_tree **out, rt_error *err)
{
    RT_TRY(rt_clear_output(out, err));
    if (!structure || (count && !leaves))
        return rt_fail(err, RT_ERR_ARG, "rt_tree_unflatten: an argument is NULL");
    size_t needed = structure->info.leaf_count;
    if (count < needed || (count > needed && !used))
        return rt_fail(err, RT_ERR_ARG, "the structure takes %zu leaves, not %zu", needed, count);
    RT_TRY(replace_slots(structure, take_leaf, (void *)&leaves, out, err));
    if (used)
        *used = needed;
    return RT_OK;
}

/* Walks all the trees in step with the first, which is being rebuilt. */
typedef struct mapping {
    const rt_tree *const *trees;
    const rt_tree **nodes;
    size_t count;
    rt_tree_fn fn;
    void *context;
} mapping;

static rt_status map_next(void *context, const rt_tree *const *first, rt_tree **out, rt_error *err)
{
    (void)first;
    const mapping *map = context;
    for (size_t i = 0; i < map->count; i++)
        map->nodes[i] = rt_tree_next_leaf(map->trees[i], map->nodes[i]);
    return map->fn(map->context, map->nodes, out, err);
}

rt_status rt_tree_map(const rt_tree *const *trees, size_t count, rt_tree_fn fn, void *context,
                      rt_tree **out, rt_error *err)
{
    RT_TRY(rt_clear_output(out, err));
    if (!trees || !count || !fn)
        return rt_fail(err, RT_ERR_ARG, "rt_tree_map needs a tree and a function");
    for (size_t i = 0; i < count; i++) {
        if (!trees[i])
            return rt_fail(err, RT_ERR_ARG, "rt_tree_map: tree %zu is NULL", i);
        if (i)
            RT_TRY(rt_tree_compare(trees[0], trees[i], err));
    }
    mapping map = {trees, rt_alloc(count, sizeof *map.nodes, err), count, fn, context};
    if (!map.nodes)
        return RT_ERR_NOMEM;
    rt_status status = replace_slots(trees[0], map_next, &map, out, err);
    free((void *)map.nodes);
    return status;
}
