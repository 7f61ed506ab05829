/* Tensors as the leaves of trees. */
#include "params/census.h"

static void retain(void *tensor)
{
    rt_tensor_retain(tensor);
}

static void release(void *tensor)
{
    rt_tensor_release(tensor);
}

static const rt_leaf_type tensor_type = {"tensor", retain, release};
static const rt_leaf_type transient_type = {"transient tensor", retain, release};

/* A leaf with no type is refused by every tree, so none ever holds a NULL tensor. */
rt_leaf rt_tensor_leaf(rt_tensor *tensor)
{
    return (rt_leaf){tensor ? &tensor_type : NULL, tensor};
}

rt_leaf rt_transient_leaf(rt_tensor *tensor)
{
    return (rt_leaf){tensor ? &transient_type : NULL, tensor};
}

bool rt_leaf_is_transient(rt_leaf leaf)
{
    return leaf.type == &transient_type;
}

rt_tensor *rt_leaf_tensor(rt_leaf leaf)
{
    return leaf.type == &tensor_type || leaf.type == &transient_type ? leaf.value : NULL;
}

rt_tensor *rt_tree_tensor(const rt_tree *tree, const char *path)
{
    const rt_tree *node = rt_tree_find(tree, path);
    return node ? rt_leaf_tensor(node->info.leaf) : NULL;
}
