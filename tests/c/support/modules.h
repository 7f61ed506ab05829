/* Modules for tests. */
#ifndef TESTS_SUPPORT_MODULES_H
#define TESTS_SUPPORT_MODULES_H

#include "retensor/load.h"
#include "support/tensors.h"

rt_tree *new_dict(void);
rt_tree *add_container(rt_tree *parent, const char *key, rt_tree_kind kind);

/* Hands the caller's reference to the tree, and lends the tensor back. */
rt_tensor *give(rt_tree *parent, const char *key, rt_tensor *tensor);

/* A row-major tensor on the host, as counting_tensor() makes. */
#define COUNTING(dtype, first, ...) counting_tensor(dtype, SHAPE(__VA_ARGS__), NULL, NULL, first)

rt_tensor *alias_of(const rt_tensor *tensor);
/* A view of the first element. */
rt_tensor *view_of(rt_tensor *tensor);

/* A leaf that is no tensor. */
extern const rt_leaf plain_leaf;

/* {"fc": {"weight": F32 [2, 3] from 1, "bias": None}, "steps": I64 [2] from 7}. The weight is named
 * "w", requires a gradient and has one from 101, is layerwise, and has itself as user data. */
rt_tree *small_module(void);
/* Whether a tensor has that weight's name and flags, and this user data. */
bool has_weight_attributes(const rt_tensor *tensor, const void *user_data);

/* A hash of every tensor's and gradient's handle, address, dtype and values. */
uint64_t fingerprint(const rt_tree *module);

#endif
