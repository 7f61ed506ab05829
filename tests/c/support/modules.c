#include "support/modules.h"

#include "base/map.h"

#include <string.h>

static const rt_leaf_type plain_type = {"int"};
const rt_leaf plain_leaf = {&plain_type};

rt_tree *new_dict(void)
{
    rt_tree *tree;
    require_ok(rt_tree_new(RT_TREE_DICT, NULL, &tree, &test_error));
    return tree;
}

rt_tree *add_container(rt_tree *parent, const char *key, rt_tree_kind kind)
{
    rt_tree *child;
    require_ok(rt_tree_add_new(parent, key, kind, &child, &test_error));
    return child;
}

rt_tensor *give(rt_tree *parent, const char *key, rt_tensor *tensor)
{
    require_ok(rt_tree_add_leaf(parent, key, rt_tensor_leaf(tensor), &test_error));
    rt_tensor_release(tensor);
    return tensor;
}

rt_tensor *alias_of(const rt_tensor *tensor)
{
    rt_tensor *alias;
    require_ok(rt_tensor_detach(tensor, &alias, &test_error));
    return alias;
}

rt_tensor *view_of(rt_tensor *tensor)
{
    rt_tensor *view;
    require_ok(rt_tensor_view(tensor, 0, SHAPE(1), NULL, &view, &test_error));
    return view;
}

rt_tree *small_module(void)
{
    rt_tree *module = new_dict(), *layer = add_container(module, "fc", RT_TREE_DICT);
    rt_tensor *weight = give(layer, "weight", COUNTING(RT_F32, 1, 2, 3));
    rt_tensor *grad = COUNTING(RT_F32, 101, 2, 3);
    require_ok(rt_tensor_set_name(weight, "w", &test_error));
    require_ok(rt_tensor_set_requires_grad(weight, true, &test_error));
    require_ok(rt_tensor_set_grad(weight, grad, &test_error));
    rt_tensor_release(grad);
    rt_tensor_set_layerwise_parallel(weight, true);
    rt_tensor_set_user_data(weight, weight);
    add_container(layer, "bias", RT_TREE_NONE);
    give(module, "steps", COUNTING(RT_I64, 7, 2));
    return module;
}

bool has_weight_attributes(const rt_tensor *tensor, const void *user_data)
{
    const char *name = rt_tensor_name(tensor);
    return name && strcmp(name, "w") == 0 && rt_tensor_requires_grad(tensor) &&
           rt_tensor_layerwise_parallel(tensor) && rt_tensor_user_data(tensor) == user_data;
}

static uint64_t hash_tensor(uint64_t hash, const rt_tensor *tensor)
{
    uintptr_t facts[] = {(uintptr_t)tensor, (uintptr_t)rt_tensor_data(tensor),
                         rt_tensor_dtype(tensor)};
    hash = rt_hash(hash, facts, sizeof facts);
    for (int64_t i = 0; rt_tensor_data(tensor) && i < rt_tensor_element_count(tensor); i++) {
        double value = element_at(tensor, i);
        hash = rt_hash(hash, &value, sizeof value);
    }
    return hash;
}

uint64_t fingerprint(const rt_tree *module)
{
    uint64_t hash = RT_HASH_START;
    for (const rt_tree *leaf = NULL; (leaf = rt_tree_next_leaf(module, leaf));) {
        const rt_tensor *tensor = rt_leaf_tensor(rt_tree_describe(leaf)->leaf);
        for (; tensor; tensor = rt_tensor_grad(tensor))
            hash = hash_tensor(hash, tensor);
    }
    return hash;
}
