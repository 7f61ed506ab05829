/* What a plan hands to a device that copies by itself. This one only takes notes. */
#include "retensor/vector.h"
#include "support/faults.h"
#include "support/tensors.h"

#include <string.h>

static struct {
    const rt_device_copy *copies;
    size_t count;
    int batches, runs, transfers;
    bool checked, overflows;
} seen;

static rt_status allocate(void *context, size_t size, void **address, rt_error *err)
{
    (void)context;
    *address = calloc(1, size);
    if (!*address)
        strcpy(err->message, "out of memory");
    return *address ? RT_OK : RT_ERR_NOMEM;
}

static void deallocate(void *context, void *address)
{
    (void)context;
    free(address);
}

static rt_status transfer(void *to, const void *from, size_t size)
{
    seen.transfers++;
    memcpy(to, from, size);
    return RT_OK;
}

static rt_status read_bytes(void *context, const void *address, void *bytes, size_t size,
                            rt_error *err)
{
    (void)context, (void)err;
    return transfer(bytes, address, size);
}

static rt_status write_bytes(void *context, void *address, const void *bytes, size_t size,
                             rt_error *err)
{
    (void)context, (void)err;
    return transfer(address, bytes, size);
}

static bool can_copy(void *context, const rt_device_copy *copy)
{
    (void)context;
    return copy->from_dtype != RT_I32;
}

static rt_status batch_new(void *context, const rt_device_copy *copies, size_t count, void **batch,
                           rt_error *err)
{
    seen.copies = copies;
    seen.count = count;
    rt_status status = allocate(context, 1, batch, err);
    seen.batches += status == RT_OK;
    return status;
}

static rt_status batch_run(void *context, void *batch, rt_device_overflow *overflow, rt_error *err)
{
    (void)context, (void)batch, (void)err;
    seen.runs++;
    seen.checked = overflow != NULL;
    if (!overflow || !seen.overflows)
        return RT_OK;
    *overflow = (rt_device_overflow){1, (const float *)seen.copies[1].from + 1};
    return RT_ERR_OVERFLOW;
}

static void batch_free(void *context, void *batch)
{
    seen.batches--;
    deallocate(context, batch);
}

static const rt_device_ops ops = {
    .struct_size = sizeof ops,
    .name = "clerk",
    .allocate = allocate,
    .deallocate = deallocate,
    .read = read_bytes,
    .write = write_bytes,
    .can_copy = can_copy,
    .batch_new = batch_new,
    .batch_run = batch_run,
    .batch_free = batch_free,
};

static int open_device(void **state)
{
    memset(&seen, 0, sizeof seen);
    return (int)rt_device_new(&ops, &seen, (rt_device **)state, NULL);
}

static int close_device(void **state)
{
    rt_device_release(*state);
    return seen.batches;
}

static rt_tensor *empty(rt_device *device, rt_dtype dtype, int ndim, const int64_t *shape)
{
    rt_tensor *tensor;
    require_ok(rt_tensor_empty(dtype, ndim, shape, device, &tensor, &test_error));
    return tensor;
}

static bool is_axis(rt_device_axis axis, int64_t extent, int64_t from_stride, int64_t to_stride)
{
    return axis.extent == extent && axis.from_stride == from_stride && axis.to_stride == to_stride;
}

static void copies_within_a_device_are_one_batch(void **state)
{
    rt_tensor *base = empty(*state, RT_F32, SHAPE(24)), *turned;
    require_ok(rt_tensor_view(base, 0, SHAPE(4, 1, 2, 3), DIMS(1, 9, 12, 4), &turned, NULL));
    rt_tensor *from[] = {empty(*state, RT_F32, SHAPE(2, 3, 4)), turned, NULL};
    rt_tensor *to[] = {empty(*state, RT_BF16, SHAPE(2, 3, 4)),
                       empty(*state, RT_F32, SHAPE(4, 1, 2, 3)), empty(*state, RT_I64, 0, NULL)};
    rt_copy_plan *plan;
    for_each_failed_allocation (rt_copy_plan_new(from, to, 3, NULL, &plan, &test_error))
        require(!plan && !seen.batches);

    const rt_device_copy *copy = seen.copies;
    require(seen.batches == 1 && seen.count == 3);
    require(copy[0].from == rt_tensor_data(from[0]) && copy[0].to == rt_tensor_data(to[0]));
    require(copy[0].from_dtype == RT_F32 && copy[0].to_dtype == RT_BF16);
    require(copy[0].axis_count == 1 && is_axis(copy[0].axes[0], 24, 4, 2));
    require(copy[1].axis_count == 2 && is_axis(copy[1].axes[0], 4, 4, 24) &&
            is_axis(copy[1].axes[1], 6, 16, 4));
    require(!copy[2].from && copy[2].axis_count == 1 && is_axis(copy[2].axes[0], 1, 0, 8));

    uint64_t allocations = allocation_count();
    require_ok(rt_copy_plan_run(plan, &test_error));
    require_ok(rt_copy_plan_run(plan, &test_error));
    require(seen.runs == 2 && !seen.transfers && allocation_count() == allocations);
    rt_copy_plan_free(plan);
    RELEASE(base, turned, from[0], to[0], to[1], to[2]);
}

static void what_the_device_refuses_goes_through_the_host(void **state)
{
    rt_tensor *from = empty(*state, RT_I32, SHAPE(2)), *to = empty(*state, RT_F32, SHAPE(2));
    ((int32_t *)rt_tensor_data(from))[1] = 7;
    require_ok(rt_tensor_copy(from, to, NULL, &test_error));
    require(!seen.runs && seen.transfers == 2 && ((float *)rt_tensor_data(to))[1] == 7);
    RELEASE(from, to);
}

static void an_overflow_names_the_tensor_and_the_value(void **state)
{
    rt_tensor *from[] = {empty(*state, RT_F32, SHAPE(2)), empty(*state, RT_F32, SHAPE(2))}, *vector;
    require_ok(rt_tensor_set_name(from[1], "bias", &test_error));
    ((float *)rt_tensor_data(from[1]))[1] = 70000;
    seen.overflows = true;
    require_error(rt_vector_from_tensors(from, 2, RT_F16, NULL, &vector, &test_error),
                  RT_ERR_OVERFLOW, "clerk: tensor 'bias': the value 70000 overflows F16");

    rt_run_opts run = {sizeof run, RT_RUN_ALLOW_OVERFLOW};
    rt_vector_opts opts = {sizeof opts, 0, &run};
    require_ok(rt_vector_from_tensors(from, 2, RT_F16, &opts, &vector, &test_error));
    require(!seen.checked);
    RELEASE(from[0], from[1], vector);
}

static void a_table_tells_its_own_devices_and_must_be_whole(void **state)
{
    require(rt_device_context(*state, &ops) == &seen && !rt_device_context(rt_device_host(), &ops));
    rt_device_ops partial = ops;
    partial.batch_free = NULL;
    rt_device *device;
    require_error(rt_device_new(&partial, NULL, &device, &test_error), RT_ERR_ARG, "all or none");
}

#define DEVICE_TEST(test) cmocka_unit_test_setup_teardown(test, open_device, close_device)

int main(void)
{
    const struct CMUnitTest tests[] = {
        DEVICE_TEST(copies_within_a_device_are_one_batch),
        DEVICE_TEST(what_the_device_refuses_goes_through_the_host),
        DEVICE_TEST(an_overflow_names_the_tensor_and_the_value),
        DEVICE_TEST(a_table_tells_its_own_devices_and_must_be_whole),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
