/* The table of policies in docs/c-guide.md, a row at a time under each policy. A handle held from
 * before the conversion stands for an optimizer. */
#include "support/modules.h"

#include "retensor/flat.h"

typedef struct fixture {
    rt_policy policy;
    bool keeps_handles;
    rt_tree *module;
    rt_tensor *held, *held_grad;
} fixture;

static int set_up(void **state)
{
    static fixture f;
    f.policy = *(const rt_policy *)*state;
    f.keeps_handles = f.policy != RT_POLICY_OVERWRITE;
    f.module = small_module();
    f.held = rt_tensor_retain(rt_tree_tensor(f.module, "fc.weight"));
    f.held_grad = rt_tensor_retain(rt_tensor_grad(f.held));
    *state = &f;
    return 0;
}

static int tear_down(void **state)
{
    fixture *f = *state;
    rt_tensor_release(f->held);
    rt_tensor_release(f->held_grad);
    rt_tree_free(f->module);
    return 0;
}

static rt_status convert(const fixture *f, rt_dtype dtype, rt_device *device, uint32_t flags)
{
    rt_module_opts opts = {sizeof opts, flags, NULL, device, dtype, f->policy};
    return rt_module_convert(f->module, &opts, &test_error);
}

static rt_tensor *at(const fixture *f, const char *path)
{
    return rt_tree_tensor(f->module, path);
}

static void handles_and_gradients(void **state)
{
    const fixture *f = *state;
    require_ok(convert(f, RT_F64, NULL, 0));
    rt_tensor *weight = at(f, "fc.weight"), *grad = rt_tensor_grad(weight);
    require(rt_tensor_dtype(weight) == RT_F64 && counts_from(weight, 1));
    require(rt_tensor_dtype(grad) == RT_F64 && counts_from(grad, 101));
    require(has_weight_attributes(weight, f->held));
    require((weight == f->held) == f->keeps_handles);
    require((grad == f->held_grad) == f->keeps_handles);

    assert_int_equal(rt_tensor_dtype(f->held), f->keeps_handles ? RT_F64 : RT_F32);
    assert_int_equal(rt_tensor_dtype(f->held_grad), rt_tensor_dtype(f->held));
    assert_ptr_equal(rt_tensor_grad(f->held), f->held_grad);
    set_element(f->held, 0, -5); /* An optimizer's step. */
    require(element_at(weight, 0) == (f->keeps_handles ? -5 : 1));
}

static void doing_nothing_keeps_the_memory(void **state)
{
    const fixture *f = *state;
    rt_tensor *view = view_of(f->held);
    require_ok(convert(f, RT_F32, rt_device_host(), 0));
    rt_tensor *weight = at(f, "fc.weight");
    require((weight == f->held) == f->keeps_handles);
    assert_ptr_equal(rt_tensor_data(weight), rt_tensor_data(view));
    assert_ptr_equal(rt_tensor_data(rt_tensor_grad(weight)), rt_tensor_data(f->held_grad));
    rt_tensor_release(view);
}

/* A view is also what a graph that saved the tensor for its backward pass would hold. */
static void views_go_stale_or_refuse(void **state)
{
    const fixture *f = *state;
    give(f->module, "late", COUNTING(RT_F32, 1, 2));
    const char *const refusals[] = {"'late' cannot be swapped", "'fc.weight.grad' cannot be"};
    for (size_t i = 0; i < 2; i++) {
        rt_tensor *view = view_of(i ? rt_tensor_grad(at(f, "fc.weight")) : at(f, "late"));
        rt_dtype old = rt_tensor_dtype(view), wanted = i ? RT_BF16 : RT_F64;
        uint64_t before = fingerprint(f->module);
        if (f->policy == RT_POLICY_SWAP) {
            require_error(convert(f, wanted, NULL, 0), RT_ERR_ARG, refusals[i]);
            assert_int_equal(fingerprint(f->module), before);
        } else {
            require_ok(convert(f, wanted, NULL, 0));
            set_element(view, 0, -1);
            require(rt_tensor_dtype(view) == old && counts_from(at(f, "late"), 1));
            require(counts_from(rt_tensor_grad(at(f, "fc.weight")), 101));
        }
        rt_tensor_release(view);
    }
}

static void detached_aliases_go_stale(void **state)
{
    const fixture *f = *state;
    rt_tensor *alias = alias_of(f->held);
    require_ok(convert(f, RT_F64, NULL, 0));
    set_element(at(f, "fc.weight"), 0, -1);
    require(rt_tensor_dtype(alias) == RT_F32 && counts_from(alias, 1));
    rt_tensor_release(alias);
}

static void require_ties(const fixture *f)
{
    assert_ptr_equal(at(f, "head"), at(f, "fc.weight"));
    assert_ptr_equal(at(f, "same_buffer"), at(f, "buffer"));
    assert_ptr_not_equal(at(f, "alias"), at(f, "head"));
    assert_ptr_equal(rt_tensor_data(at(f, "alias")), rt_tensor_data(at(f, "head")));
    assert_ptr_equal(rt_tensor_grad(at(f, "alias")), rt_tensor_grad(at(f, "head")));
    require((at(f, "head") == f->held) == f->keeps_handles);
    require(has_weight_attributes(at(f, "head"), f->held));
    assert_false(rt_tensor_requires_grad(at(f, "alias")));
}

static void ties_survive_casts_devices_and_meta(void **state)
{
    const fixture *f = *state;
    sealed_device device;
    sealed_open(&device);
    give(f->module, "head", rt_tensor_retain(f->held));
    require_ok(rt_tensor_set_grad(give(f->module, "alias", alias_of(f->held)), f->held_grad, NULL));
    rt_tensor *buffer = give(f->module, "buffer", COUNTING(RT_F32, 40, 2, 3));
    require_ok(rt_tree_add_leaf(f->module, "same_buffer", rt_transient_leaf(buffer), NULL));

    require_ok(convert(f, RT_F64, device.handle, 0));
    require_ties(f);
    assert_int_equal(device.blocks, 4);
    require(counts_from(at(f, "alias"), 1) && counts_from(at(f, "same_buffer"), 40));
    require_ok(convert(f, RT_BF16, rt_device_meta(), 0));
    require_ties(f);
    sealed_close(&device);

    require_error(convert(f, RT_DTYPE_NONE, rt_device_host(), 0), RT_ERR_ARG,
                  "'fc.weight' is on meta");
    require_ok(convert(f, RT_DTYPE_NONE, rt_device_host(), RT_MODULE_EMPTY));
    require_ties(f);
    rt_tensor *head = at(f, "head");
    require(rt_tensor_dtype(head) == RT_BF16 && rt_tensor_data(head));
    require(rt_tensor_data(rt_tensor_grad(head)) && rt_tensor_data(at(f, "steps")));
    assert_ptr_not_equal(rt_tensor_data(head), rt_tensor_data(at(f, "buffer")));
}

static void buffers_follow_the_policy_and_other_tensors_do_not_change(void **state)
{
    const fixture *f = *state;
    rt_tensor *buffer = COUNTING(RT_F32, 1, 2), *moment = COUNTING(RT_F32, 1, 2, 3);
    require_ok(rt_tree_add_leaf(f->module, "cache", rt_transient_leaf(buffer), NULL));
    require_ok(rt_tree_add_leaf(f->module, "plain", (rt_leaf){plain_leaf.type, moment}, NULL));
    require_ok(convert(f, RT_F64, NULL, 0));
    assert_int_equal(rt_tensor_dtype(at(f, "cache")), RT_F64);
    require((at(f, "cache") == buffer) == f->keeps_handles);
    assert_int_equal(rt_tensor_dtype(moment), RT_F32);
    rt_tensor_release(buffer);
    rt_tensor_release(moment);
}

static void a_cast_detaches_from_flat_buffers_visibly(void **state)
{
    const fixture *f = *state;
    rt_flat *flat;
    require_ok(rt_flat_new(&f->held, 1, NULL, &flat, &test_error));
    require_ok(convert(f, RT_F32, NULL, 0));
    require_ok(rt_flat_check(flat, &test_error));
    require_ok(convert(f, RT_F64, NULL, 0));
    require(counts_from(at(f, "fc.weight"), 1));
    assert_int_equal(rt_flat_check(flat, NULL), f->keeps_handles ? RT_ERR_ARG : RT_OK);
    rt_flat_free(flat);
}

/* Tells the three policies apart by what they do to a tensor that has a view. */
static rt_policy policy_in_effect(rt_policy asked)
{
    rt_tree *module = new_dict();
    rt_tensor *held = rt_tensor_retain(give(module, "w", COUNTING(RT_F32, 0, 2)));
    rt_tensor *view = view_of(held);
    rt_module_opts opts = {sizeof opts, .dtype = RT_F64, .policy = asked};
    rt_policy found = RT_POLICY_SWAP;
    if (rt_module_convert(module, &opts, NULL) == RT_OK)
        found = rt_tree_tensor(module, "w") == held ? RT_POLICY_SET_DATA : RT_POLICY_OVERWRITE;
    rt_tensor_release(view);
    rt_tensor_release(held);
    rt_tree_free(module);
    return found;
}

static void flags_choose_unless_the_call_does(void **state)
{
    (void)state;
    assert_false(rt_get_overwrite_module_params_on_conversion());
    assert_false(rt_get_swap_module_params_on_conversion());
    const rt_policy chosen[] = {RT_POLICY_SET_DATA, RT_POLICY_OVERWRITE, RT_POLICY_SWAP,
                                RT_POLICY_SWAP};
    for (int flags = 3; flags >= 0; flags--) {
        rt_set_overwrite_module_params_on_conversion(flags & 1);
        rt_set_swap_module_params_on_conversion(flags & 2);
        assert_int_equal(rt_get_overwrite_module_params_on_conversion(), flags & 1);
        assert_int_equal(rt_get_swap_module_params_on_conversion(), flags >> 1);
        assert_int_equal(policy_in_effect(RT_POLICY_DEFAULT), chosen[flags]);
        for (int i = 0; i < 3; i++)
            assert_int_equal(policy_in_effect(chosen[i]), chosen[i]);
    }
}

#define UNDER(test, policy)                                                                        \
    {                                                                                              \
#test " under " #policy, test, set_up, tear_down, &(policy)                                \
    }
#define UNDER_EACH(test) UNDER(test, set_data), UNDER(test, overwrite), UNDER(test, swap)

int main(void)
{
    rt_policy set_data = RT_POLICY_SET_DATA, overwrite = RT_POLICY_OVERWRITE, swap = RT_POLICY_SWAP;
    const struct CMUnitTest tests[] = {
        UNDER_EACH(handles_and_gradients),
        UNDER_EACH(doing_nothing_keeps_the_memory),
        UNDER_EACH(views_go_stale_or_refuse),
        UNDER_EACH(detached_aliases_go_stale),
        UNDER_EACH(ties_survive_casts_devices_and_meta),
        UNDER_EACH(buffers_follow_the_policy_and_other_tensors_do_not_change),
        UNDER_EACH(a_cast_detaches_from_flat_buffers_visibly),
        cmocka_unit_test(flags_choose_unless_the_call_does),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
