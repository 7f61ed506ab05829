/* Devices behind their function table, and meta. */
#include "support/faults.h"
#include "support/tensors.h"

#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void the_host_cannot_touch_sealed_memory(void **state)
{
    (void)state;
    sealed_device device;
    sealed_open(&device);
    rt_tensor *tensor = counting_tensor(RT_F32, SHAPE(4), NULL, device.handle, 0);
    pid_t child = fork();
    if (child == 0) {
        signal(SIGSEGV, SIG_DFL);
        signal(SIGBUS, SIG_DFL);
        _exit(*(volatile char *)rt_tensor_data(tensor));
    }
    int result;
    require(waitpid(child, &result, 0) == child && WIFSIGNALED(result));
    rt_tensor_release(tensor);
    sealed_close(&device);
}

static void values_travel_between_devices(void **state)
{
    (void)state;
    sealed_device first, second;
    sealed_open(&first);
    sealed_open(&second);
    rt_tensor *source = counting_tensor(RT_F32, SHAPE(300, 700), DIMS(1, 300), NULL, 5);
    rt_tensor *there, *further, *back;
    require_ok(rt_tensor_clone(source, RT_DTYPE_NONE, first.handle, NULL, &there, &test_error));
    require(rt_tensor_device(there) == first.handle && counts_from(there, 5));
    require(rt_tensor_strides(there)[1] == 300 && first.writes < 10);

    require_ok(rt_tensor_clone(there, RT_F64, second.handle, NULL, &further, &test_error));
    require(counts_from(further, 5));
    require_ok(rt_tensor_empty(RT_I32, SHAPE(300, 700), NULL, &back, &test_error));
    require_ok(rt_tensor_copy(further, back, NULL, &test_error));
    require(counts_from(back, 5));

    RELEASE(source, there, further, back);
    sealed_close(&first);
    sealed_close(&second);
}

static void a_strided_write_leaves_the_gaps_alone(void **state)
{
    (void)state;
    sealed_device device;
    sealed_open(&device);
    rt_tensor *whole, *column, *source = counting_tensor(RT_F32, SHAPE(3), NULL, NULL, 1);
    require_ok(rt_tensor_zeros(RT_F32, SHAPE(3, 2), device.handle, &whole, &test_error));
    require_ok(rt_tensor_view(whole, 5, SHAPE(3), DIMS(-2), &column, &test_error));
    require_ok(rt_tensor_copy(source, column, NULL, &test_error));
    require_values(whole, 0, 3, 0, 2, 0, 1);
    rt_tensor_release(source);
    rt_tensor_release(column);
    rt_tensor_release(whole);
    sealed_close(&device);
}

static void tensors_keep_their_device_alive(void **state)
{
    (void)state;
    sealed_device device;
    sealed_open(&device);
    rt_tensor *tensor = counting_tensor(RT_F32, SHAPE(2), NULL, device.handle, 0);
    rt_device_release(device.handle);
    require(!device.destroyed && strcmp(rt_device_name(rt_tensor_device(tensor)), "sealed") == 0);
    rt_tensor_release(tensor);
    require(device.destroyed && device.blocks == 0);
}

static void failures_name_the_device_and_leak_nothing(void **state)
{
    (void)state;
    sealed_device device;
    sealed_open(&device);
    rt_tensor *source = counting_tensor(RT_F32, SHAPE(2), NULL, NULL, 0), *copy;
    require_ok(rt_tensor_set_name(source, "bias", &test_error));
    for_each_failed_allocation (rt_tensor_clone(source, 0, device.handle, NULL, &copy, &test_error))
        require(!copy && device.blocks == 0);
    rt_tensor_release(copy);

    device.broken = true;
    require_error(rt_tensor_clone(source, 0, device.handle, NULL, &copy, &test_error), RT_ERR_IO,
                  "sealed: the device is broken (at tensor 'bias')");
    require(rt_tensor_clone(source, 0, device.handle, NULL, &copy, NULL) == RT_ERR_IO && !copy);
    rt_tensor_release(source);
    sealed_close(&device);
}

static void an_incomplete_table_is_refused(void **state)
{
    (void)state;
    rt_device_ops ops = RT_DEVICE_OPS_INIT;
    ops.name = "nothing";
    rt_device *device;
    require_error(rt_device_new(&ops, NULL, &device, &test_error), RT_ERR_ARG, "needs a name, and");
    require_error(rt_device_new(NULL, NULL, &device, &test_error), RT_ERR_ARG, "needs a name, and");
    require(!device);
}

static void meta_has_shapes_but_no_values(void **state)
{
    (void)state;
    rt_tensor *huge, *part, *copy, *real = counting_tensor(RT_F32, SHAPE(2), NULL, NULL, 0);
    require_ok(rt_tensor_zeros(RT_F32, SHAPE(1 << 20, 1 << 20), rt_device_meta(), &huge, NULL));
    require_ok(rt_tensor_view(huge, 7, SHAPE(2), NULL, &part, &test_error));
    require(!rt_tensor_data(part) && rt_tensor_device(part) == rt_device_meta());
    require_ok(rt_tensor_copy(real, part, NULL, &test_error));
    require_error(rt_tensor_copy(part, real, NULL, &test_error), RT_ERR_ARG, "on meta");
    require_ok(rt_tensor_clone(huge, RT_BF16, NULL, NULL, &copy, &test_error));
    require(rt_tensor_dtype(copy) == RT_BF16 && rt_tensor_device(copy) == rt_device_meta());
    RELEASE(huge, part, copy, real);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_host_cannot_touch_sealed_memory),
        cmocka_unit_test(values_travel_between_devices),
        cmocka_unit_test(a_strided_write_leaves_the_gaps_alone),
        cmocka_unit_test(tensors_keep_their_device_alive),
        cmocka_unit_test(failures_name_the_device_and_leak_nothing),
        cmocka_unit_test(an_incomplete_table_is_refused),
        cmocka_unit_test(meta_has_shapes_but_no_values),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
