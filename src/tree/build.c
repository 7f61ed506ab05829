/* Making, joining and freeing nodes. */
#include "tree/tree.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static const char *const kind_names[] = {
    [RT_TREE_HOLE] = "hole",   [RT_TREE_NONE] = "None", [RT_TREE_LIST] = "list",
    [RT_TREE_TUPLE] = "tuple", [RT_TREE_DICT] = "dict",
};

static bool is_container(rt_tree_kind kind)
{
    return kind >= RT_TREE_LIST && kind <= RT_TREE_DICT;
}

static rt_status new_node(rt_tree_kind kind, const char *type_name, rt_tree **out, rt_error *err)
{
    size_t name_size = strlen(type_name) + 1;
    rt_tree *node = *out = rt_alloc(1, sizeof *node + name_size, err);
    if (!node)
        return RT_ERR_NOMEM;
    memcpy(node->type_name, type_name, name_size);
    node->info = (rt_tree_info){.kind = kind, .type_name = node->type_name};
    node->info.leaf_count = rt_tree_is_slot(node);
    node->height = 1;
    return RT_OK;
}

rt_status rt_tree_new(rt_tree_kind kind, const char *type_name, rt_tree **out, rt_error *err)
{
    RT_TRY(rt_clear_output(out, err));
    if (kind == RT_TREE_HOLE || kind == RT_TREE_NONE)
        return new_node(kind, kind_names[kind], out, err);
    if (!is_container(kind))
        return rt_fail(err, RT_ERR_ARG, "kind %d is no container, None or hole", (int)kind);
    if (kind == RT_TREE_NAMED_TUPLE && !type_name)
        return rt_fail(err, RT_ERR_ARG, "a named tuple needs a type name");
    return new_node(kind, type_name ? type_name : kind_names[kind], out, err);
}

static void hold(rt_leaf leaf)
{
    if (leaf.type->retain)
        leaf.type->retain(leaf.value);
}

static void let_go(rt_leaf leaf)
{
    if (leaf.type && leaf.type->release)
        leaf.type->release(leaf.value);
}

rt_status rt_tree_new_leaf(rt_leaf leaf, rt_tree **out, rt_error *err)
{
    RT_TRY(rt_clear_output(out, err));
    if (!leaf.type || !leaf.type->name)
        return rt_fail(err, RT_ERR_ARG, "a leaf needs a type that has a name");
    const uint64_t *reserved = leaf.type->reserved;
    if (reserved[0] | reserved[1] | reserved[2] | reserved[3])
        return rt_fail(err, RT_ERR_ARG, "the leaf's type needs a newer retensor than " RT_VERSION);
    RT_TRY(new_node(RT_TREE_LEAF, leaf.type->name, out, err));
    hold(leaf);
    (*out)->info.leaf = leaf;
    return RT_OK;
}

void rt_tree_replace_value(rt_tree *leaf, void *value)
{
    rt_leaf old = leaf->info.leaf;
    leaf->info.leaf.value = value;
    hold(leaf->info.leaf);
    let_go(old);
}

static void free_node(rt_tree *node)
{
    for (size_t i = 0; i < node->info.child_count; i++)
        free_node(node->children[i]);
    let_go(node->info.leaf);
    rt_map_free(&node->by_key);
    free((void *)node->children);
    free(node->key);
    free(node);
}

void rt_tree_free(rt_tree *tree)
{
    if (tree && !tree->info.parent)
        free_node(tree);
}

static rt_status check_joint(const rt_tree *parent, const rt_tree *child, rt_error *err)
{
    if (!parent || !child)
        return rt_fail(err, RT_ERR_ARG, "adding to a tree needs a parent and a child");
    if (!is_container(parent->info.kind))
        return rt_fail(err, RT_ERR_ARG, "a node of type %s holds no children", parent->type_name);
    int depth = child->height;
    for (const rt_tree *above = parent; above; above = above->info.parent, depth++) {
        if (above == child)
            return rt_fail(err, RT_ERR_ARG, "adding a %s inside itself would make a cycle",
                           child->type_name);
    }
    if (child->info.parent)
        return rt_fail(err, RT_ERR_ARG, "the node is already the child '%s' of a %s", child->key,
                       child->info.parent->type_name);
    if (depth > RT_TREE_MAX_DEPTH)
        return rt_fail(err, RT_ERR_LIMIT, "a depth of %d exceeds the limit of %d", depth,
                       RT_TREE_MAX_DEPTH);
    return RT_OK;
}

static rt_status join(rt_tree *parent, const char *key, bool is_number, rt_tree *child,
                      rt_error *err)
{
    if (rt_map_get(&parent->by_key, key))
        return rt_fail(err, RT_ERR_ARG, "the %s already has the key '%s'", parent->type_name, key);
    RT_TRY(rt_reserve((void *)&parent->children, &parent->child_capacity,
                      parent->info.child_count + 1, sizeof *parent->children, err));
    char *own = rt_alloc_string(key, err);
    if (!own)
        return RT_ERR_NOMEM;
    if (rt_tree_has_keys(parent) && rt_map_put(&parent->by_key, own, child, err) != RT_OK) {
        free(own);
        return RT_ERR_NOMEM;
    }
    child->info.key = child->key = own;
    child->info.key_is_number = is_number;
    child->info.parent = parent;
    child->position = parent->info.child_count++;
    parent->children[child->position] = child;
    for (rt_tree *below = child; below->info.parent; below = below->info.parent) {
        rt_tree *above = below->info.parent;
        above->info.leaf_count += child->info.leaf_count;
        above->height = RT_MAX(above->height, below->height + 1);
    }
    return RT_OK;
}

static rt_status join_at_number(rt_tree *parent, int64_t number, rt_tree *child, rt_error *err)
{
    char key[sizeof "-9223372036854775808"];
    snprintf(key, sizeof key, "%" PRId64, number);
    return join(parent, key, true, child, err);
}

rt_status rt_tree_add(rt_tree *parent, const char *key, rt_tree *child, rt_error *err)
{
    RT_TRY(check_joint(parent, child, err));
    if (rt_tree_has_keys(parent) != (key != NULL))
        return rt_fail(err, RT_ERR_ARG, "a child of a %s takes %s key", parent->type_name,
                       key ? "no" : "a");
    return key ? join(parent, key, false, child, err)
               : join_at_number(parent, (int64_t)parent->info.child_count, child, err);
}

rt_status rt_tree_add_numbered(rt_tree *parent, int64_t key, rt_tree *child, rt_error *err)
{
    RT_TRY(check_joint(parent, child, err));
    if (parent->info.kind != RT_TREE_DICT)
        return rt_fail(err, RT_ERR_ARG, "only a dict takes integer keys, not a %s",
                       parent->type_name);
    return join_at_number(parent, key, child, err);
}

rt_status rt_tree_add_like(rt_tree *parent, const rt_tree *model, rt_tree *child, rt_error *err)
{
    RT_TRY(check_joint(parent, child, err));
    return join(parent, model->key, model->info.key_is_number, child, err);
}

static rt_status add_or_free(rt_tree *parent, const char *key, rt_tree *child, rt_error *err)
{
    rt_status status = rt_tree_add(parent, key, child, err);
    if (status != RT_OK)
        rt_tree_free(child);
    return status;
}

rt_status rt_tree_add_new(rt_tree *parent, const char *key, rt_tree_kind kind, rt_tree **child,
                          rt_error *err)
{
    rt_tree *node;
    if (child)
        *child = NULL;
    RT_TRY(rt_tree_new(kind, NULL, &node, err));
    RT_TRY(add_or_free(parent, key, node, err));
    if (child)
        *child = node;
    return RT_OK;
}

rt_status rt_tree_add_leaf(rt_tree *parent, const char *key, rt_leaf leaf, rt_error *err)
{
    rt_tree *node;
    RT_TRY(rt_tree_new_leaf(leaf, &node, err));
    return add_or_free(parent, key, node, err);
}
