#include "support/faults.h"
#include "support/modules.h"

#include "base/error.h"

static void clones_are_plain_and_keep_the_gradient(void **state)
{
    (void)state;
    rt_tree *inputs = small_module(), *clones;
    rt_tensor *source = rt_tree_tensor(inputs, "fc.weight");
    give(add_container(inputs, "again", RT_TREE_TUPLE), NULL, rt_tensor_retain(source));
    uint64_t before = fingerprint(inputs);
    for_each_failed_allocation (rt_clone_inputs(inputs, NULL, &clones, &test_error))
        assert_null(clones);

    require(rt_tree_same_structure(inputs, clones));
    const char *const paths[] = {"fc.weight", "again.0"};
    for (size_t i = 0; i < RT_COUNT_OF(paths); i++) {
        rt_tensor *clone = rt_tree_tensor(clones, paths[i]), *grad = rt_tensor_grad(clone);
        require(counts_from(clone, 1) && grad && counts_from(grad, 101));
        require(rt_tensor_requires_grad(clone) && !rt_tensor_name(clone));
        set_element(clone, 0, -1);
        set_element(grad, 0, -1);
    }
    rt_tensor *steps = rt_tree_tensor(clones, "steps");
    require(counts_from(steps, 7) && !rt_tensor_requires_grad(steps) && !rt_tensor_grad(steps));
    assert_int_equal(fingerprint(inputs), before);
    rt_tree_free(inputs), rt_tree_free(clones);
}

/* The expected strides are PyTorch 2.13's. */
static void strides_and_devices_are_kept(void **state)
{
    (void)state;
    const struct {
        int ndim;
        int64_t shape[4], strides[4], cloned[4];
    } cases[] = {
        {2, {3, 2}, {1, 3}, {1, 3}}, {4, {2, 3, 2, 2}, {12, 1, 6, 3}, {12, 1, 6, 3}},
        {2, {4, 3}, {6, 2}, {3, 1}}, {2, {3, 4}, {2, 6}, {1, 3}},
        {2, {2, 3}, {0, 1}, {3, 1}},
    };
    sealed_device device;
    sealed_open(&device);
    for (size_t i = 0; i < RT_COUNT_OF(cases); i++) {
        rt_tensor *source = counting_tensor(RT_F32, cases[i].ndim, cases[i].shape, cases[i].strides,
                                            device.handle, 0);
        rt_tree *lone, *clones;
        require_ok(rt_tree_new_leaf(rt_tensor_leaf(source), &lone, &test_error));
        require_ok(rt_clone_inputs(lone, NULL, &clones, &test_error));
        rt_tensor *clone = rt_tree_tensor(clones, "");
        assert_ptr_equal(rt_tensor_device(clone), device.handle);
        assert_memory_equal(rt_tensor_strides(clone), cases[i].cloned,
                            (size_t)cases[i].ndim * sizeof(int64_t));
        for (int64_t e = 0; e < rt_tensor_element_count(source); e++)
            require(element_at(clone, e) == element_at(source, e));
        rt_tensor_release(source);
        rt_tree_free(lone), rt_tree_free(clones);
    }
    sealed_close(&device);
}

static void other_leaves_are_refused(void **state)
{
    (void)state;
    rt_tree *inputs = small_module(), *clones;
    require_error(rt_tree_add_leaf(inputs, "n", rt_tensor_leaf(NULL), &test_error), RT_ERR_ARG,
                  "needs a type");
    require_ok(rt_tree_add_leaf(rt_tree_find(inputs, "fc"), "n", plain_leaf, &test_error));
    require_error(rt_clone_inputs(inputs, NULL, &clones, &test_error), RT_ERR_ARG,
                  "at 'fc.n': cannot process an object of type int; accepted types: tensors");
    assert_null(clones);
    rt_tree_free(inputs);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(clones_are_plain_and_keep_the_gradient),
        cmocka_unit_test(strides_and_devices_are_kept),
        cmocka_unit_test(other_leaves_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
