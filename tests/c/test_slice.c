/* Slicing and merging in memory, against values worked out by hand. */
#include "retensor/slice.h"
#include "support/faults.h"
#include "support/tensors.h"

#include <string.h>

#define GIVEN(slices) (const rt_tensor *const *)(slices), sizeof(slices) / sizeof *(slices)

static rt_tensor *named(int ndim, const int64_t *shape, rt_device *device, double first)
{
    rt_tensor *tensor = counting_tensor(RT_F32, ndim, shape, NULL, device, first);
    require_ok(rt_tensor_set_name(tensor, "w", &test_error));
    return tensor;
}

static rt_layout *strategy(rt_strategy_item item)
{
    rt_layout *layout;
    item.struct_size = sizeof item;
    item.name = item.name ? item.name : "w";
    require_ok(rt_layout_from_strategy(&item, 1, &layout, &test_error));
    return layout;
}

static void release_all(const rt_tensor *const *tensors, size_t count)
{
    while (count--)
        rt_tensor_release((rt_tensor *)tensors[count]);
}

static void map_values_count_axes_from_the_right(void **state)
{
    (void)state;
    rt_tensor *whole = named(SHAPE(2, 3), NULL, 1), *parts[3];
    rt_ints mesh = RT_INTS(2, 3);
    require_ok(rt_slice_tensor(whole, mesh, RT_INTS(1, -1), 5, NULL, &parts[0], &test_error));
    require_ok(rt_slice_tensor(whole, mesh, RT_INTS(1, -1), 2, NULL, &parts[1], &test_error));
    for_each_failed_allocation (
        rt_slice_tensor(whole, mesh, RT_INTS(-1, 0), 4, NULL, &parts[2], &test_error))
        require(!parts[2]);
    require_values(parts[0], 4, 5, 6);
    require_values(parts[1], 1, 2, 3);
    require_values(parts[2], 2, 5);
    require(rt_tensor_shape(parts[0])[0] == 1 && rt_tensor_shape(parts[2])[1] == 1);
    release_all(GIVEN(parts));
    rt_tensor_release(whole);
}

static void strides_devices_meta_and_scalars_work(void **state)
{
    (void)state;
    sealed_device device;
    sealed_open(&device);
    rt_tensor *tensors[4] = {counting_tensor(RT_I64, SHAPE(2, 4), DIMS(1, 2), device.handle, 0)};
    require_ok(rt_tensor_empty(RT_BF16, SHAPE(1 << 20, 1 << 20), rt_device_meta(), &tensors[1],
                               &test_error));
    require_ok(rt_tensor_empty(RT_F32, SHAPE(0, 4), NULL, &tensors[2], &test_error));
    tensors[3] = counting_tensor(RT_F32, 0, NULL, NULL, NULL, 7);
    rt_tensor *parts[4];
    for (int i = 0; i < 4; i++) {
        rt_ints map = i < 3 ? RT_INTS(-1, 0) : (rt_ints){0};
        require_ok(rt_slice_tensor(tensors[i], RT_INTS(2), map, 1, NULL, &parts[i], &test_error));
        require(rt_tensor_device(parts[i]) == rt_tensor_device(tensors[i]));
    }
    require_values(parts[0], 2, 3, 6, 7);
    require(rt_tensor_shape(parts[1])[1] == 1 << 19 && rt_tensor_shape(parts[2])[1] == 2);
    require_values(parts[3], 7);
    release_all(GIVEN(parts));
    release_all(GIVEN(tensors));
    sealed_close(&device);
}

static void bad_slicing_is_refused(void **state)
{
    (void)state;
    rt_tensor *whole = named(SHAPE(2, 3), NULL, 1), *part = whole;
#define REFUSED(tensor, map, rank, words)                                                          \
    require_error(rt_slice_tensor(tensor, RT_INTS(2, 3), map, rank, NULL, &part, &test_error),     \
                  RT_ERR_ARG, words)
    REFUSED(NULL, RT_INTS(1, -1), 0, "is NULL");
    require(!part);
    REFUSED(whole, RT_INTS(1, -1), 6, "rank 6 is not one of the 6");
    REFUSED(whole, RT_INTS(1, -1), -1, "rank -1");
    REFUSED(whole, RT_INTS(1), 0, "has length 1");
    REFUSED(whole, RT_INTS(0, -1), 0, "2 does not divide into 3");
    REFUSED(whole, RT_INTS(2, -1), 0, "neither -1 nor");
    REFUSED(whole, RT_INTS(1, 1), 0, "used twice");
    require(counts_from(whole, 1));
    rt_tensor_release(whole);
}

static void layerwise_loading_takes_a_block_of_rows(void **state)
{
    (void)state;
    rt_tensor *loaded = named(SHAPE(6, 2), NULL, 0), *current = named(SHAPE(2, 2), NULL, 0), *part;
    for_each_failed_allocation (rt_slice_layerwise(loaded, current, 2, 3, NULL, &part, &test_error))
        require(!part);
    require_values(part, 8, 9, 10, 11);
    rt_tensor_release(part);
    require_ok(rt_slice_layerwise(current, current, 2, 3, NULL, &part, &test_error));
    require_values(part, 0, 1, 2, 3);
    rt_tensor_release(part);

    require_error(rt_slice_layerwise(loaded, current, 1, 2, NULL, &part, &test_error), RT_ERR_ARG,
                  "gets shape [3, 2], but the parameter has shape [2, 2]");
    require_error(rt_slice_layerwise(loaded, current, 0, 0, NULL, &part, &test_error), RT_ERR_ARG,
                  "of the 0 ranks");
    rt_tensor_release(loaded);
    rt_tensor_release(current);
}

static void merging_keeps_the_name_and_the_flags(void **state)
{
    (void)state;
    rt_tensor *slices[] = {named(SHAPE(1, 2), NULL, 0), named(SHAPE(3, 2), NULL, 2)}, *whole;
    require_ok(rt_tensor_set_requires_grad(slices[0], true, &test_error));
    rt_tensor_set_layerwise_parallel(slices[0], true);
    rt_layout *uneven = strategy((rt_strategy_item){
        .dev_mat = RT_INTS(2), .tensor_map = RT_INTS(0, -1), .param_split_shape = RT_INTS(1, 3)});
    for (int i = 0; i < 2; i++) {
        for_each_failed_allocation (
            rt_slice_merge(GIVEN(slices), i ? uneven : NULL, NULL, &whole, &test_error))
            require(!whole);
        require(rt_tensor_shape(whole)[0] == 4 && counts_from(whole, 0));
        require(strcmp(rt_tensor_name(whole), "w") == 0);
        require(rt_tensor_requires_grad(whole) && rt_tensor_layerwise_parallel(whole));
        rt_tensor_release(whole);
    }
    rt_layout_free(uneven);
    release_all(GIVEN(slices));
}

static void fields_interleave_the_ranks(void **state)
{
    (void)state;
    rt_tensor *slices[] = {named(SHAPE(4, 1), NULL, 0), named(SHAPE(4, 1), NULL, 10)}, *whole;
    rt_layout *fields = strategy(
        (rt_strategy_item){.dev_mat = RT_INTS(2), .tensor_map = RT_INTS(0, -1), .field = 2});
    require_ok(rt_slice_merge(GIVEN(slices), fields, NULL, &whole, &test_error));
    require_values(whole, 0, 1, 10, 11, 2, 3, 12, 13);
    rt_tensor_release(whole);
    rt_layout_free(fields);
    release_all(GIVEN(slices));
}

static void replicas_are_compared_or_left_out(void **state)
{
    (void)state;
    rt_tensor *slices[4], *whole;
    for (int rank = 0; rank < 4; rank++)
        slices[rank] = named(SHAPE(1), NULL, rank + 1);
    rt_layout *layout =
        strategy((rt_strategy_item){.dev_mat = RT_INTS(2, 2), .tensor_map = RT_INTS(0)});
    require_error(rt_slice_merge(GIVEN(slices), layout, NULL, &whole, &test_error), RT_ERR_CORRUPT,
                  "tensor 'w': replicas differ");
    rt_run_opts first = RT_RUN_OPTS_INIT;
    first.flags = RT_RUN_FIRST_REPLICA;
    require_ok(rt_slice_merge(GIVEN(slices), layout, &first, &whole, &test_error));
    require_values(whole, 1, 2);
    rt_tensor_release(whole);

    const rt_tensor *some[] = {NULL, slices[1], slices[2], NULL};
    require_ok(rt_slice_merge(GIVEN(some), layout, NULL, &whole, &test_error));
    require_values(whole, 3, 2);
    rt_tensor_release(whole);
    some[2] = NULL;
    require_error(rt_slice_merge(GIVEN(some), layout, NULL, &whole, &test_error), RT_ERR_ARG,
                  "slice 0: tensor 'w' is missing");
    rt_layout_free(layout);
    release_all(GIVEN(slices));
}

static void slices_that_do_not_fit_are_refused(void **state)
{
    (void)state;
    rt_tensor *tensors[] = {named(SHAPE(2, 2), NULL, 0),
                            named(SHAPE(2, 3), NULL, 0),
                            named(SHAPE(4, 2), NULL, 0),
                            named(0, NULL, NULL, 0),
                            counting_tensor(RT_F32, SHAPE(2, 2), NULL, NULL, 0),
                            counting_tensor(RT_I32, SHAPE(2, 2), NULL, NULL, 0)};
    require_ok(rt_tensor_set_name(tensors[5], "w", &test_error));
    rt_strategy_item item = {.dev_mat = RT_INTS(2), .tensor_map = RT_INTS(0, -1)};
    rt_layout *rows = strategy(item);
    item.name = "v";
    rt_layout *other = strategy(item);
    const struct {
        int first, second;
        size_t count;
        const rt_layout *layout;
        const char *words;
    } cases[] = {
        {0, 0, 0, NULL, "no slices"},
        {0, 1, 2, NULL, "rank 1 holds shape [2, 3]"},
        {0, 2, 2, rows, "rank 0 holds shape [2, 2]"},
        {0, 3, 2, NULL, "has 0 dimensions"},
        {3, 3, 2, NULL, "is a scalar"},
        {0, 4, 2, NULL, "slice 1 is named"},
        {0, 5, 2, NULL, "holds it as I32"},
        {0, 0, 1, rows, "has 2 ranks"},
        {0, 0, 2, other, "no layout for tensor 'w'"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const rt_tensor *slices[] = {tensors[cases[i].first], tensors[cases[i].second]};
        rt_tensor *whole;
        require_error(
            rt_slice_merge(slices, cases[i].count, cases[i].layout, NULL, &whole, &test_error),
            RT_ERR_ARG, cases[i].words);
    }
    rt_layout_free(rows);
    rt_layout_free(other);
    release_all(GIVEN(tensors));
}

/* The whole would take 2^41 bytes, so it cannot have been made. */
static void merge_and_split_makes_no_full_tensor(void **state)
{
    (void)state;
    rt_tensor *slices[2], *part;
    float values[2] = {3, 5};
    rt_wrap_opts repeated = RT_WRAP_OPTS_INIT;
    repeated.strides = DIMS(0, 0, 0);
    for (int rank = 0; rank < 2; rank++) {
        require_ok(rt_tensor_wrap(&values[rank], RT_F32, SHAPE(1, 1 << 16, 1 << 22), &repeated,
                                  &slices[rank], &test_error));
        require_ok(rt_tensor_set_name(slices[rank], "w", &test_error));
    }
    rt_layout *train =
        strategy((rt_strategy_item){.dev_mat = RT_INTS(2), .tensor_map = RT_INTS(0, -1, -1)});
    rt_layout *predict =
        strategy((rt_strategy_item){.dev_mat = RT_INTS(1 << 16), .tensor_map = RT_INTS(-1, 0, -1)});
    require_ok(
        rt_slice_merge_and_split(GIVEN(slices), train, predict, 9, NULL, &part, &test_error));
    require(rt_tensor_element_count(part) == 1 << 23);
    require(element_at(part, (1 << 22) - 1) == 3 && element_at(part, 1 << 22) == 5);
    rt_tensor_release(part);
    rt_layout_free(train);
    rt_layout_free(predict);
    release_all(GIVEN(slices));
}

static void merge_and_split_follows_stages_tuples_and_optimizer_shards(void **state)
{
    (void)state;
    const rt_strategy_item items[] = {
        {sizeof *items, 0, "v", RT_INTS(4), RT_INTS(0)},
        {sizeof *items, 0, "w", RT_INTS(2, 2), RT_INTS(0, 1), RT_INTS(2), .stage = 1},
    };
    rt_layout *predict,
        *train = strategy((rt_strategy_item){
            .dev_mat = RT_INTS(2, 2), .tensor_map = RT_INTS(1), .opt_weight_shard_size = -1});
    require_ok(rt_layout_from_strategy(items, 2, &predict, &test_error));
    rt_tensor *slices[4], *part;
    for (int rank = 0; rank < 4; rank++)
        slices[rank] = named(SHAPE(2), NULL, 2 * rank);
    for_each_failed_allocation (
        rt_slice_merge_and_split(GIVEN(slices), train, predict, 5, NULL, &part, &test_error))
        require(!part);
    require_values(part, 4, 5);
    rt_tensor_release(part);
    require_ok(
        rt_slice_merge_and_split(GIVEN(slices), train, predict, 3, NULL, &part, &test_error));
    require(!part);
    rt_layout_free(train);
    rt_layout_free(predict);
    release_all(GIVEN(slices));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(map_values_count_axes_from_the_right),
        cmocka_unit_test(strides_devices_meta_and_scalars_work),
        cmocka_unit_test(bad_slicing_is_refused),
        cmocka_unit_test(layerwise_loading_takes_a_block_of_rows),
        cmocka_unit_test(merging_keeps_the_name_and_the_flags),
        cmocka_unit_test(fields_interleave_the_ranks),
        cmocka_unit_test(replicas_are_compared_or_left_out),
        cmocka_unit_test(slices_that_do_not_fit_are_refused),
        cmocka_unit_test(merge_and_split_makes_no_full_tensor),
        cmocka_unit_test(merge_and_split_follows_stages_tuples_and_optimizer_shards),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
