#include "support/modules.h"

static void everything_changes_places(void **state)
{
    (void)state;
    rt_tree *module = small_module();
    rt_tensor *a = rt_tree_tensor(module, "fc.weight"), *b = rt_tree_tensor(module, "steps");
    rt_tensor *grad = rt_tensor_grad(a);
    void *data = rt_tensor_data(a);
    require_ok(rt_tensor_swap(a, b, &test_error));

    require(rt_tensor_dtype(a) == RT_I64 && rt_tensor_ndim(a) == 1 && counts_from(a, 7));
    require(!rt_tensor_name(a) && !rt_tensor_grad(a) && !rt_tensor_requires_grad(a));
    require(rt_tensor_data(b) == data && rt_tensor_ndim(b) == 2 && counts_from(b, 1));
    require(has_weight_attributes(b, a) && rt_tensor_grad(b) == grad);
    rt_tree_free(module);
}

static void views_and_gradients_refuse(void **state)
{
    (void)state;
    rt_tree *module = small_module();
    rt_tensor *a = rt_tree_tensor(module, "fc.weight"), *b = rt_tree_tensor(module, "steps");
    rt_tensor *view = view_of(a);
    uint64_t before = fingerprint(module);
    require_error(rt_tensor_swap(a, b, &test_error), RT_ERR_ARG, "'w' cannot be swapped while");
    require_error(rt_tensor_swap(b, a, &test_error), RT_ERR_ARG, "'w' cannot be swapped while");
    require_error(rt_tensor_swap(view, a, &test_error), RT_ERR_ARG, "a view of it");
    require_ok(rt_tensor_swap(a, a, &test_error));
    rt_tensor_release(view);
    require_error(rt_tensor_swap(rt_tensor_grad(a), a, &test_error), RT_ERR_ARG, "own gradient");
    require_error(rt_tensor_swap(a, NULL, &test_error), RT_ERR_ARG, "`b` is NULL");
    assert_int_equal(fingerprint(module), before);
    require_ok(rt_tensor_swap(a, b, &test_error));
    rt_tree_free(module);
}

static void being_a_view_or_sharing_memory_is_fine(void **state)
{
    (void)state;
    rt_tensor *base = COUNTING(RT_F32, 1, 3), *view = view_of(base);
    rt_tensor *other = COUNTING(RT_F64, 9, 2), *alias = alias_of(other);
    require_ok(rt_tensor_swap(view, other, &test_error));
    require_values(view, 9, 10);
    require_values(other, 1);

    /* The hold on the base went with the elements. */
    rt_tensor_release(view);
    require_error(rt_tensor_swap(base, alias, &test_error), RT_ERR_ARG, "a view of it");
    rt_tensor_release(other);
    require_ok(rt_tensor_swap(base, alias, &test_error));
    rt_tensor_release(base);
    rt_tensor_release(alias);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(everything_changes_places),
        cmocka_unit_test(views_and_gradients_refuse),
        cmocka_unit_test(being_a_view_or_sharing_memory_is_fine),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
