/* DLPack's ownership and refusals. test_dlpack.py checks the ABI against NumPy and PyTorch. */
#include "retensor/dlpack.h"
#include "support/faults.h"
#include "support/tensors.h"

static void count_deletion(rt_dl_managed *self)
{
    ++*(int *)self->manager_ctx;
}

static void the_deleter_runs_once_and_only_after_success(void **state)
{
    (void)state;
    float values[] = {0, 1, 2, 3, 4};
    int deletions = 0;
    rt_dl_tensor described = {values, RT_DL_CPU, 0, 2, {2, 32, 1}, (int64_t[]){2, 2}, NULL, 4};
    rt_dl_managed managed = {1, 9, &deletions, count_deletion, RT_DL_READ_ONLY, described}, *again;
    rt_tensor *tensor;
    for_each_failed_allocation (rt_tensor_from_dlpack(&managed, NULL, &tensor, &test_error))
        require(!tensor && deletions == 0);
    require_values(tensor, 1, 2, 3, 4);
    for_each_failed_allocation (rt_tensor_to_dlpack(tensor, &again, &test_error))
        require(!again);
    rt_tensor_release(tensor);
    require(deletions == 0 && again->flags == RT_DL_READ_ONLY);
    require(again->dl_tensor.data == values + 1 && again->dl_tensor.strides[0] == 2);
    again->deleter(again);
    require(deletions == 1);
}

static void what_retensor_cannot_hold_is_refused(void **state)
{
    (void)state;
    char bytes[8];
    rt_error *err = &test_error;
    rt_tensor *tensor;
    rt_dl_managed managed = {2, .dl_tensor = {bytes, RT_DL_CPU, 0, 1, {17, 4, 1}, (int64_t[]){2}}};
    require_error(rt_tensor_from_dlpack(&managed, NULL, &tensor, err), RT_ERR_UNSUPPORTED, "2.0");
    managed.major_version = 1;
    managed.flags = RT_DL_PADDED;
    require_error(rt_tensor_from_dlpack(&managed, NULL, &tensor, err), RT_ERR_UNSUPPORTED,
                  "padded");

    rt_dl_tensor *bare = &managed.dl_tensor;
    bare->dtype.lanes = 2;
    bare->strides = (int64_t[]){2};
    require_error(rt_tensor_wrap_dlpack(bare, NULL, &tensor, err), RT_ERR_UNSUPPORTED, "adjacent");
    bare->ndim = RT_MAX_DIMS + 1;
    require_error(rt_tensor_wrap_dlpack(bare, NULL, &tensor, err), RT_ERR_LIMIT, "dimensions");
    bare->dtype = (rt_dl_dtype){2, 32, 4};
    require_error(rt_tensor_wrap_dlpack(bare, NULL, &tensor, err), RT_ERR_UNSUPPORTED, "4 lanes");

    rt_dl_managed *exported;
    require_ok(rt_tensor_empty(RT_F32, SHAPE(1), rt_device_meta(), &tensor, err));
    require_error(rt_tensor_to_dlpack(tensor, &exported, err), RT_ERR_UNSUPPORTED, "on meta");
    rt_tensor_release(tensor);
}

static void device_memory_needs_its_device(void **state)
{
    (void)state;
    sealed_device device;
    sealed_open(&device);
    rt_tensor *tensor = counting_tensor(RT_F32, SHAPE(2, 3), DIMS(1, 2), device.handle, 0), *copy;
    rt_dl_managed *managed;
    require_ok(rt_tensor_to_dlpack(tensor, &managed, &test_error));
    rt_tensor_release(tensor);
    require(managed->dl_tensor.device_type == SEALED_DLPACK_TYPE);
    require_error(rt_tensor_from_dlpack(managed, NULL, &tensor, &test_error), RT_ERR_ARG,
                  "device 0 of type 12, which is not cpu");
    require_ok(rt_tensor_from_dlpack(managed, device.handle, &tensor, &test_error));
    require(device.reads == 0);
    require_ok(rt_tensor_clone(tensor, RT_DTYPE_NONE, rt_device_host(), NULL, &copy, &test_error));
    require(counts_from(copy, 0));
    RELEASE(tensor, copy);
    sealed_close(&device);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_deleter_runs_once_and_only_after_success),
        cmocka_unit_test(what_retensor_cannot_hold_is_refused),
        cmocka_unit_test(device_memory_needs_its_device),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
