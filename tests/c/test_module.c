/* What conversions do whatever the policy: dtypes, strides, moves, and failing cleanly. */
#include "support/faults.h"
#include "support/modules.h"

#include "base/error.h"

static rt_status convert(rt_tree *module, rt_module_opts opts)
{
    opts.struct_size = sizeof opts;
    return rt_module_convert(module, &opts, &test_error);
}

static void each_kind_of_dtype_follows_its_rule(void **state)
{
    (void)state;
    const struct {
        rt_dtype own, asked, result;
        uint32_t flags;
    } cases[] = {
        {RT_F32, RT_F16, RT_F16},
        {RT_F8_E4M3, RT_F32, RT_F32},
        {RT_I32, RT_F16, RT_I32},
        {RT_BOOL, RT_F64, RT_BOOL},
        {RT_C64, RT_F64, RT_C64},
        {RT_C64, RT_C128, RT_C128},
        {RT_F32, RT_C64, RT_C64},
        {RT_U8, RT_C64, RT_U8},
        {RT_I32, RT_F16, RT_F16, RT_MODULE_CAST_ALL},
        {RT_F32, RT_I8, RT_I8, RT_MODULE_CAST_ALL},
    };
    for (size_t i = 0; i < RT_COUNT_OF(cases); i++) {
        rt_tree *module = new_dict();
        rt_tensor *tensor;
        require_ok(rt_tensor_zeros(cases[i].own, SHAPE(3), NULL, &tensor, &test_error));
        give(module, "t", tensor);
        require_ok(convert(module, (rt_module_opts){0, cases[i].flags, .dtype = cases[i].asked}));
        assert_int_equal(rt_tensor_dtype(tensor), cases[i].result);
        rt_tree_free(module);
    }
}

static void casts_round_to_even_and_keep_strides(void **state)
{
    (void)state;
    rt_tree *module = new_dict();
    rt_tensor *turned =
        give(module, "turned", counting_tensor(RT_F32, SHAPE(3, 2), DIMS(1, 3), NULL, 256));
    rt_tensor *stepped =
        give(module, "stepped", counting_tensor(RT_F32, SHAPE(3, 4), DIMS(2, 6), NULL, 0));
    rt_tensor *scalar = give(module, "scalar", counting_tensor(RT_F64, 0, NULL, NULL, NULL, 3));
    rt_tensor *empty = give(module, "empty", COUNTING(RT_F32, 0, 0, 4));
    require_ok(convert(module, (rt_module_opts){.dtype = RT_BF16}));
    require_values(turned, 256, 256, 258, 260, 260, 260);
    assert_memory_equal(rt_tensor_strides(turned), DIMS(1, 3), 2 * sizeof(int64_t));
    assert_memory_equal(rt_tensor_strides(stepped), DIMS(1, 3), 2 * sizeof(int64_t));
    require(counts_from(stepped, 0) && counts_from(scalar, 3));
    require(rt_tensor_dtype(scalar) == RT_BF16 && rt_tensor_dtype(empty) == RT_BF16);
    rt_tree_free(module);
}

static void a_transpose_stays_tied_and_a_first_row_does_not(void **state)
{
    (void)state;
    rt_tree *module = new_dict();
    rt_tensor *square = give(module, "square", COUNTING(RT_F32, 0, 2, 2)), *turned;
    require_ok(rt_tensor_view(square, 0, SHAPE(2, 2), DIMS(1, 2), &turned, &test_error));
    give(module, "turned", turned);
    rt_tensor *alias = give(module, "alias", alias_of(square));
    rt_tensor *row = give(module, "row", view_of(square));
    require_ok(convert(module, (rt_module_opts){.dtype = RT_F64}));
    require_values(turned, 0, 2, 1, 3);
    require(counts_from(row, 0) && rt_tensor_data(row) != rt_tensor_data(square));
    assert_ptr_equal(rt_tensor_data(turned), rt_tensor_data(square));
    assert_ptr_equal(rt_tensor_data(alias), rt_tensor_data(square));
    rt_tree_free(module);
}

static bool stop(void *context, uint64_t done, uint64_t total)
{
    (void)context;
    return done < total;
}

static void failures_change_nothing(void **state)
{
    (void)state;
    sealed_device device;
    sealed_open(&device);
    device.broken = true;
    rt_tree *module = small_module();
    rt_tensor *large = give(module, "large", COUNTING(RT_F32, 70000, 2));
    rt_run_opts stopping = {sizeof stopping, .progress = stop};
    const struct {
        rt_module_opts opts;
        rt_status status;
        const char *words;
    } cases[] = {
        {{.dtype = RT_I32}, RT_ERR_ARG, "I32 needs RT_MODULE_CAST_ALL"},
        {{0, RT_MODULE_CAST_ALL, .dtype = RT_I32}, RT_ERR_ARG, "'fc.weight' requires a gradient"},
        {{.dtype = (rt_dtype)99}, RT_ERR_ARG, "99 is not a dtype"},
        {{.policy = (rt_policy)4}, RT_ERR_ARG, "4 is not a policy"},
        {{.flags = 4}, RT_ERR_ARG, "unknown flags"},
        {{.dtype = RT_F4}, RT_ERR_UNSUPPORTED, "cannot cast F32 to F4"},
        {{.dtype = RT_F16}, RT_ERR_OVERFLOW, "tensor 'large'"},
        {{.dtype = RT_F64, .run = &stopping}, RT_ERR_CANCELLED, "interrupted"},
        {{.device = device.handle}, RT_ERR_IO, "broken"},
    };
    uint64_t before = fingerprint(module);
    for (size_t i = 0; i < RT_COUNT_OF(cases); i++) {
        require_error(convert(module, cases[i].opts), cases[i].status, cases[i].words);
        assert_int_equal(fingerprint(module), before);
    }
    require_error(rt_module_convert(NULL, NULL, &test_error), RT_ERR_ARG, "NULL");

    rt_run_opts allowing = {sizeof allowing, RT_RUN_ALLOW_OVERFLOW};
    require_ok(convert(module, (rt_module_opts){.dtype = RT_F16, .run = &allowing}));
    assert_int_equal(*(const uint16_t *)rt_tensor_data(large), 0x7C00);
    rt_tree_free(module);
    sealed_close(&device);
}

static void a_move_takes_the_inputs_along_or_changes_nothing(void **state)
{
    (void)state;
    sealed_device device;
    sealed_open(&device);
    for (rt_policy policy = RT_POLICY_SET_DATA; policy <= RT_POLICY_SWAP; policy++) {
        rt_tree *module = small_module(), *inputs = small_module(), *moved;
        give(module, "alias", alias_of(rt_tree_tensor(module, "fc.weight")));
        rt_tensor *there =
            give(inputs, "there", counting_tensor(RT_F32, SHAPE(2), NULL, device.handle, 5));
        rt_module_opts opts = {sizeof opts, 0, NULL, device.handle, RT_F64, policy};
        uint64_t before = fingerprint(module), inputs_before = fingerprint(inputs);
        for_each_failed_allocation (rt_module_move(module, inputs, &opts, &moved, &test_error))
            require(!moved && fingerprint(module) == before && device.blocks == 1);

        rt_tensor *steps = rt_tree_tensor(module, "steps");
        rt_tensor *input = rt_tree_tensor(moved, "fc.weight");
        require(rt_tensor_device(steps) == device.handle && rt_tensor_dtype(steps) == RT_I64);
        require(counts_from(steps, 7) && counts_from(rt_tree_tensor(module, "alias"), 1));
        require(rt_tensor_device(input) == device.handle && rt_tensor_dtype(input) == RT_F32);
        require(counts_from(input, 1) && rt_tensor_requires_grad(input) && !rt_tensor_grad(input));
        require(rt_tree_tensor(moved, "there") == there && rt_tree_same_structure(moved, inputs));
        assert_int_equal(fingerprint(inputs), inputs_before);
        rt_tree_free(module), rt_tree_free(inputs), rt_tree_free(moved);
    }
    sealed_close(&device);
}

static void a_bad_input_leaves_the_model_where_it_was(void **state)
{
    (void)state;
    rt_tree *module = small_module(), *inputs = new_dict(), *moved;
    require_ok(rt_tree_add_leaf(inputs, "count", plain_leaf, NULL));
    rt_module_opts opts = {sizeof opts, .device = rt_device_meta()};
    uint64_t before = fingerprint(module);
    require_error(rt_module_move(module, inputs, &opts, &moved, &test_error), RT_ERR_ARG,
                  "at 'count': cannot process an object of type int");
    require_error(rt_module_move(module, module, NULL, &moved, &test_error), RT_ERR_ARG, "device");
    assert_int_equal(fingerprint(module), before);
    rt_tree_free(module), rt_tree_free(inputs);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_kind_of_dtype_follows_its_rule),
        cmocka_unit_test(casts_round_to_even_and_keep_strides),
        cmocka_unit_test(a_transpose_stays_tied_and_a_first_row_does_not),
        cmocka_unit_test(failures_change_nothing),
        cmocka_unit_test(a_move_takes_the_inputs_along_or_changes_nothing),
        cmocka_unit_test(a_bad_input_leaves_the_model_where_it_was),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
