/* Flat buffers. */
#include "retensor/flat.h"
#include "retensor/vector.h"
#include "support/faults.h"
#include "support/tensors.h"
#include "tensor/tensor.h"

static rt_tensor *parameter(int ndim, const int64_t *shape, const int64_t *strides, double first)
{
    rt_tensor *tensor = counting_tensor(RT_F32, ndim, shape, strides, NULL, first);
    require_ok(rt_tensor_set_requires_grad(tensor, true, &test_error));
    return tensor;
}

/* The gradient is row-major, whatever the parameter is. */
static void give_grad(rt_tensor *tensor, double first)
{
    rt_tensor *grad =
        counting_tensor(rt_tensor_dtype(tensor), rt_tensor_ndim(tensor), rt_tensor_shape(tensor),
                        NULL, rt_tensor_device(tensor), first);
    require_ok(rt_tensor_set_grad(tensor, grad, &test_error));
    rt_tensor_release(grad);
}

static rt_flat *flatten(rt_tensor *const *parameters, size_t count, int64_t chunk)
{
    rt_flat *flat;
    rt_flat_opts opts = {sizeof opts, .chunk = chunk};
    require_ok(rt_flat_new(parameters, count, &opts, &flat, &test_error));
    require_ok(rt_flat_check(flat, &test_error));
    return flat;
}

static bool lies_at(const rt_flat *flat, size_t index, size_t group, int64_t offset)
{
    size_t its_group;
    int64_t its_offset;
    return rt_flat_locate(flat, index, &its_group, &its_offset) && its_group == group &&
           its_offset == offset;
}

static void parameters_become_views_of_padded_buffers(void **state)
{
    (void)state;
    rt_tensor *p[] = {parameter(SHAPE(2, 2), NULL, 1), parameter(SHAPE(3), NULL, 5)}, *earlier;
    give_grad(p[0], 11);
    require_ok(rt_tensor_detach(p[0], &earlier, &test_error));
    rt_flat *flat = flatten(p, 2, 4);
    rt_tensor *weights = rt_flat_buffer(flat, 0), *grads = rt_tensor_grad(weights);
    require_values(weights, 1, 2, 3, 4, 5, 6, 7, 0);
    require_values(grads, 11, 12, 13, 14, 0, 0, 0, 0);
    require(lies_at(flat, 0, 0, 0) && lies_at(flat, 1, 0, 4) && !lies_at(flat, 2, 0, 7));
    require(rt_flat_group_count(flat) == 1 && !rt_flat_buffer(flat, 1));

    set_element(weights, 1, -2);
    set_element(rt_tensor_grad(p[1]), 2, 9);
    require(element_at(grads, 6) == 9 && counts_from(earlier, 1));
    rt_flat_free(flat);
    require_values(p[0], 1, -2, 3, 4);
    RELEASE(p[0], p[1], earlier);
}

static void any_strides_keep_their_values(void **state)
{
    (void)state;
    rt_tensor *p[] = {parameter(SHAPE(3, 2), DIMS(1, 3), 0), parameter(0, NULL, NULL, 6),
                      parameter(SHAPE(0, 4), NULL, 0), parameter(SHAPE(2, 2), DIMS(2, 8), 7),
                      parameter(SHAPE(1, 2, 2, 2), DIMS(8, 1, 4, 2), 11)};
    give_grad(p[0], 20);
    rt_flat *flat = flatten(p, 5, 0);
    require_values(rt_flat_buffer(flat, 0), 0, 2, 4, 1, 3, 5, 6, 7, 9, 8, 10, 11, 15, 12, 16, 13,
                   17, 14, 18);
    require(counts_from(p[0], 0) && counts_from(p[3], 7) && counts_from(p[4], 11));
    require(counts_from(rt_tensor_grad(p[0]), 20));
    require(rt_dims_equal(2, rt_tensor_strides(p[0]), DIMS(1, 3)));
    require(rt_dims_equal(2, rt_tensor_strides(rt_tensor_grad(p[0])), DIMS(1, 3)));
    require(rt_dims_equal(2, rt_tensor_strides(p[3]), DIMS(1, 2)));
    require(rt_dims_equal(4, rt_tensor_strides(p[4]), DIMS(8, 1, 4, 2)));
    rt_flat_free(flat);
    release_tensors(p, 5);
}

static void tied_parameters_take_one_range(void **state)
{
    (void)state;
    rt_tensor *p[5] = {parameter(SHAPE(2, 2), NULL, 0), parameter(SHAPE(1), NULL, 4)};
    p[2] = rt_tensor_retain(p[0]);
    require_ok(rt_tensor_view(p[0], 0, SHAPE(2, 2), DIMS(1, 2), &p[3], &test_error));
    require_ok(rt_tensor_detach(p[0], &p[4], &test_error));
    give_grad(p[3], 10);
    give_grad(p[4], 20);
    rt_flat *flat;
    require_error(rt_flat_new(p, 5, NULL, &flat, &test_error), RT_ERR_ARG,
                  "gradients are separate");
    require_ok(rt_tensor_set_grad(p[4], NULL, &test_error));

    flat = flatten(p, 5, 0);
    require_values(rt_flat_buffer(flat, 0), 0, 1, 2, 3, 4);
    require_values(p[3], 0, 2, 1, 3);
    require_values(rt_tensor_grad(p[3]), 10, 11, 12, 13);
    require_values(rt_tensor_grad(p[0]), 10, 12, 11, 13);
    require(lies_at(flat, 2, 0, 0) && lies_at(flat, 3, 0, 0) && lies_at(flat, 4, 0, 0));
    require(rt_tensor_data(p[4]) == rt_tensor_data(p[0]));
    rt_flat_free(flat);
    release_tensors(p, 5);
}

static void columns_are_apart_but_a_partial_overlap_is_refused(void **state)
{
    (void)state;
    rt_tensor *fused = parameter(SHAPE(2, 3), NULL, 0), *p[3];
    require_ok(rt_tensor_view(fused, 0, SHAPE(2, 2), DIMS(3, 1), &p[0], &test_error));
    require_ok(rt_tensor_view(fused, 2, SHAPE(2), DIMS(3), &p[1], &test_error));
    require_ok(rt_tensor_view(fused, 4, SHAPE(1), NULL, &p[2], &test_error));
    rt_flat *flat;
    require_error(rt_flat_new(p, 3, NULL, &flat, &test_error), RT_ERR_ARG,
                  "(item 0) and '(unnamed)' (item 2) overlap in part");
    flat = flatten(p, 2, 0);
    require_values(rt_flat_buffer(flat, 0), 0, 1, 3, 4, 2, 5);
    rt_flat_free(flat);
    RELEASE(fused, p[0], p[1], p[2]);
}

static void each_dtype_and_device_has_a_group(void **state)
{
    (void)state;
    sealed_device device;
    sealed_open(&device);
    rt_tensor *p[6] = {parameter(SHAPE(1), NULL, 1),
                       counting_tensor(RT_I64, SHAPE(2), NULL, NULL, 2),
                       counting_tensor(RT_F32, SHAPE(2, 2), DIMS(1, 2), device.handle, 4),
                       parameter(SHAPE(1), NULL, 8)};
    require_ok(rt_tensor_empty(RT_F32, SHAPE(4), rt_device_meta(), &p[4], &test_error));
    require_ok(rt_tensor_empty(RT_F32, SHAPE(4), rt_device_meta(), &p[5], &test_error));
    give_grad(p[2], 1);
    rt_flat *flat = flatten(p, 6, 3);
    require(rt_flat_group_count(flat) == 4 && lies_at(flat, 3, 0, 1) && lies_at(flat, 5, 3, 4));
    require_values(rt_flat_buffer(flat, 0), 1, 8, 0);
    require_values(rt_flat_buffer(flat, 1), 2, 3, 0);
    require(!rt_tensor_grad(rt_flat_buffer(flat, 1)) && device.blocks == 2);
    require_values(rt_flat_buffer(flat, 2), 4, 6, 5, 7, 0, 0);
    require_values(rt_tensor_grad(rt_flat_buffer(flat, 2)), 1, 3, 2, 4, 0, 0);
    require(rt_tensor_element_count(rt_flat_buffer(flat, 3)) == 9);
    rt_flat_free(flat);
    release_tensors(p, 6);
    sealed_close(&device);
}

static void frozen_parameters_and_plain_tensors_gain_no_gradient(void **state)
{
    (void)state;
    rt_tensor *p[] = {counting_tensor(RT_F32, SHAPE(2), NULL, NULL, 1),
                      parameter(SHAPE(1), NULL, 3)};
    give_grad(p[1], 7);
    const rt_tensor *grad = rt_tensor_grad(p[1]);
    rt_flat *plain;
    rt_flat_opts opts = {sizeof opts, RT_FLAT_NO_GRADS};
    require_ok(rt_flat_new(p, 2, &opts, &plain, &test_error));
    require_values(rt_flat_buffer(plain, 0), 1, 2, 3);
    require(!rt_tensor_grad(rt_flat_buffer(plain, 0)) && rt_tensor_grad(p[1]) == grad);

    rt_flat *flat = flatten(p, 2, 0);
    require_values(rt_tensor_grad(rt_flat_buffer(flat, 0)), 0, 0, 7);
    require(!rt_tensor_grad(p[0]));
    require_error(rt_flat_check(plain, &test_error), RT_ERR_ARG, "item 0: tensor");
    rt_flat_free(plain);
    rt_flat_free(flat);
    release_tensors(p, 2);
}

static void detached_tensors_are_noticed_and_brought_back(void **state)
{
    (void)state;
    rt_tensor *p[] = {parameter(SHAPE(2), NULL, 1), parameter(SHAPE(2), NULL, 3),
                      parameter(SHAPE(1), NULL, 5)};
    for (size_t i = 0; i < 3; i++)
        give_grad(p[i], 10);
    require_ok(rt_tensor_set_name(p[1], "bias", &test_error));
    rt_flat *flat = flatten(p, 3, 0);
    require_ok(rt_tensor_set_grad(p[1], NULL, &test_error));
    require_error(rt_flat_check(flat, &test_error), RT_ERR_ARG,
                  "the gradient of 'bias' is detached");

    rt_tensor *moved = parameter(SHAPE(2), NULL, 50), *buffer = rt_flat_buffer(flat, 0);
    rt_tensor_rebind(p[0], moved);
    give_grad(p[0], 60);
    for_each_failed_allocation (rt_flat_attach(flat, NULL, &test_error))
        require(counts_from(buffer, 1) && rt_tensor_data(p[0]) == rt_tensor_data(moved));
    require_ok(rt_flat_check(flat, &test_error));
    require_values(buffer, 50, 51, 3, 4, 5);
    require_values(rt_tensor_grad(buffer), 60, 61, 0, 0, 10);

    rt_tensor_rebind(p[2], moved);
    require_error(rt_flat_attach(flat, NULL, &test_error), RT_ERR_ARG, "has changed its shape");
    rt_tensor_rebind(buffer, moved);
    require_error(rt_flat_check(flat, &test_error), RT_ERR_ARG, "was replaced");
    rt_flat_free(flat);
    RELEASE(p[0], p[1], p[2], moved);
}

static void parts_are_equal_views(void **state)
{
    (void)state;
    rt_tensor *p = parameter(SHAPE(7), NULL, 1), *part;
    give_grad(p, 11);
    rt_flat *flat = flatten(&p, 1, 3);
    require_error(rt_flat_part(flat, 0, 0, 2, &part, &test_error), RT_ERR_ARG, "no 2 equal parts");
    require_error(rt_flat_part(flat, 0, 0, 0, &part, &test_error), RT_ERR_ARG, "no rank 0 of 0");
    require_error(rt_flat_part(flat, 1, 0, 3, &part, &test_error), RT_ERR_ARG, "no group 1");
    for_each_failed_allocation (rt_flat_part(flat, 0, 2, 3, &part, &test_error))
        require(!part);
    require_values(part, 7, 0, 0);
    require_values(rt_tensor_grad(part), 17, 0, 0);
    set_element(part, 0, -1);
    require(element_at(p, 6) == -1);
    rt_flat_free(flat);
    RELEASE(p, part);
}

static void a_failure_changes_no_parameter(void **state)
{
    (void)state;
    sealed_device device;
    sealed_open(&device);
    rt_tensor *p[] = {parameter(SHAPE(2, 3), DIMS(1, 2), 0), parameter(SHAPE(2), NULL, 6),
                      counting_tensor(RT_F64, SHAPE(2), NULL, device.handle, 8), NULL};
    give_grad(p[0], 20);
    const void *data = rt_tensor_data(p[0]), *grad = rt_tensor_grad(p[0]);
    rt_flat *flat;
    rt_flat_opts opts = {sizeof opts, .chunk = -1};
    require_error(rt_flat_new(p, 3, &opts, &flat, &test_error), RT_ERR_ARG, "negative");
    require_error(rt_flat_new(p, 0, NULL, &flat, &test_error), RT_ERR_ARG, "at least one");
    require_error(rt_flat_new(p, 4, NULL, &flat, &test_error), RT_ERR_ARG, "item 3 of the list");
    device.broken = true;
    require_error(rt_flat_new(p, 3, NULL, &flat, &test_error), RT_ERR_IO, "broken");
    device.broken = false;

    opts.chunk = 5;
    for_each_failed_allocation (rt_flat_new(p, 3, &opts, &flat, &test_error)) {
        require(!flat && rt_tensor_data(p[0]) == data && rt_tensor_grad(p[0]) == grad);
        require(!rt_tensor_grad(p[1]) && device.blocks == 1);
    }
    require(counts_from(p[0], 0) && counts_from(p[2], 8) && rt_tensor_data(p[0]) != data);
    rt_flat_free(flat);
    release_tensors(p, 3);
    sealed_close(&device);
}

static void a_kept_plan_fills_flattened_parameters(void **state)
{
    (void)state;
    rt_tensor *p[] = {parameter(SHAPE(2, 2), DIMS(1, 2), 0), parameter(SHAPE(2), NULL, 4)};
    rt_tensor *from[] = {counting_tensor(RT_F64, SHAPE(2, 2), NULL, NULL, 10), NULL};
    rt_flat *flat = flatten(p, 2, 0);
    rt_copy_plan *plan;
    for_each_failed_allocation (rt_copy_plan_new(from, p, 2, NULL, &plan, &test_error))
        require(!plan);
    require_ok(rt_copy_plan_run(plan, &test_error));
    require_values(rt_flat_buffer(flat, 0), 10, 12, 11, 13, 0, 0);
    rt_copy_plan_free(plan);
    rt_flat_free(flat);
    RELEASE(p[0], p[1], from[0]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(parameters_become_views_of_padded_buffers),
        cmocka_unit_test(any_strides_keep_their_values),
        cmocka_unit_test(tied_parameters_take_one_range),
        cmocka_unit_test(columns_are_apart_but_a_partial_overlap_is_refused),
        cmocka_unit_test(each_dtype_and_device_has_a_group),
        cmocka_unit_test(frozen_parameters_and_plain_tensors_gain_no_gradient),
        cmocka_unit_test(detached_tensors_are_noticed_and_brought_back),
        cmocka_unit_test(parts_are_equal_views),
        cmocka_unit_test(a_failure_changes_no_parameter),
        cmocka_unit_test(a_kept_plan_fills_flattened_parameters),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
