#include "support/tensors.h"

#include "base/error.h"

#include <string.h>

/* Turns a host address into one that no process can map, and back. */
static void *flip(const void *address)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    return (void *)((uintptr_t)address ^ (UINT64_C(1) << 55));
}

static rt_status sealed_allocate(void *context, size_t size, void **address, rt_error *err)
{
    void *bytes = malloc(size);
    if (!bytes)
        return rt_fail(err, RT_ERR_NOMEM, "out of memory");
    memset(bytes, 0xA5, size); /* So that nothing passes for zeroed by luck. */
    ((sealed_device *)context)->blocks++;
    *address = flip(bytes);
    return RT_OK; /* NOLINT(clang-analyzer-unix.Malloc) */
}

static void sealed_deallocate(void *context, void *address)
{
    ((sealed_device *)context)->blocks--;
    free(flip(address));
}

static rt_status transfer(const sealed_device *device, void *to, const void *from, size_t size,
                          rt_error *err)
{
    if (device->broken)
        return rt_fail(err, RT_ERR_IO, "the device is broken");
    memcpy(to, from, size);
    return RT_OK;
}

static rt_status sealed_read(void *context, const void *address, void *bytes, size_t size,
                             rt_error *err)
{
    ((sealed_device *)context)->reads++;
    return transfer(context, bytes, flip(address), size, err);
}

static rt_status sealed_write(void *context, void *address, const void *bytes, size_t size,
                              rt_error *err)
{
    ((sealed_device *)context)->writes++;
    return transfer(context, flip(address), bytes, size, err);
}

static void sealed_destroy(void *context)
{
    ((sealed_device *)context)->destroyed = true;
}

void sealed_open(sealed_device *device)
{
    static const rt_device_ops ops = {
        .struct_size = sizeof ops,
        .name = "sealed",
        .dlpack_type = SEALED_DLPACK_TYPE,
        .allocate = sealed_allocate,
        .deallocate = sealed_deallocate,
        .read = sealed_read,
        .write = sealed_write,
        .destroy = sealed_destroy,
    };
    *device = (sealed_device){0};
    require_ok(rt_device_new(&ops, device, &device->handle, &test_error));
}

void sealed_close(sealed_device *device)
{
    rt_device_release(device->handle);
    require(device->blocks == 0 && device->destroyed);
}

void release_tensors(rt_tensor *const *tensors, size_t count)
{
    for (size_t i = 0; i < count; i++)
        rt_tensor_release(tensors[i]);
}

static void *locate(const rt_tensor *tensor, int64_t index)
{
    require(index >= 0 && index < rt_tensor_element_count(tensor));
    int64_t offset = 0;
    for (int d = rt_tensor_ndim(tensor) - 1; d >= 0; d--) {
        offset += index % rt_tensor_shape(tensor)[d] * rt_tensor_strides(tensor)[d];
        index /= rt_tensor_shape(tensor)[d];
    }
    char *first = rt_tensor_data(tensor);
    require(first);
    first = rt_tensor_device(tensor) == rt_device_host() ? first : flip(first);
    return first + offset * (int64_t)(rt_dtype_bits(rt_tensor_dtype(tensor)) / 8);
}

typedef union single {
    float value;
    uint16_t halves[2];
} single;

double element_at(const rt_tensor *tensor, int64_t index)
{
    const void *element = locate(tensor, index);
    switch (rt_tensor_dtype(tensor)) {
    case RT_BF16:
        return (single){.halves = {0, *(const uint16_t *)element}}.value;
    case RT_F32:
        return *(const float *)element;
    case RT_I32:
        return *(const int32_t *)element;
    case RT_I64:
        return (double)*(const int64_t *)element;
    default:
        require(rt_tensor_dtype(tensor) == RT_F64);
        return *(const double *)element;
    }
}

void set_element(rt_tensor *tensor, int64_t index, double value)
{
    void *element = locate(tensor, index);
    switch (rt_tensor_dtype(tensor)) {
    case RT_F8_E4M3: /* For whole numbers from 1 to 16: the exponent's bias goes from 127 to 7. */
        *(uint8_t *)element = (uint8_t)(((single){(float)value}.halves[1] >> 4) - (120 << 3));
        break;
    case RT_BF16:
        *(uint16_t *)element = (single){(float)value}.halves[1];
        break;
    case RT_F32:
        *(float *)element = (float)value;
        break;
    case RT_I32:
        *(int32_t *)element = (int32_t)value;
        break;
    case RT_I64:
        *(int64_t *)element = (int64_t)value;
        break;
    default:
        require(rt_tensor_dtype(tensor) == RT_F64);
        *(double *)element = value;
    }
}

/* Not a view, so that it behaves as a tensor of its own. */
static rt_tensor *strided_tensor(rt_dtype dtype, int ndim, const int64_t *shape,
                                 const int64_t *strides, rt_device *device)
{
    int64_t length = 1;
    for (int d = 0; d < ndim; d++)
        length += shape[d] ? (shape[d] - 1) * strides[d] : 0;
    rt_tensor *memory, *view, *tensor;
    require_ok(rt_tensor_empty(dtype, 1, &length, device, &memory, &test_error));
    require_ok(rt_tensor_view(memory, 0, ndim, shape, strides, &view, &test_error));
    require_ok(rt_tensor_detach(view, &tensor, &test_error));
    rt_tensor_release(view);
    rt_tensor_release(memory);
    return tensor;
}

rt_tensor *counting_tensor(rt_dtype dtype, int ndim, const int64_t *shape, const int64_t *strides,
                           rt_device *device, double first)
{
    rt_tensor *tensor;
    if (strides)
        tensor = strided_tensor(dtype, ndim, shape, strides, device);
    else
        require_ok(rt_tensor_empty(dtype, ndim, shape, device, &tensor, &test_error));
    for (int64_t i = 0; i < rt_tensor_element_count(tensor); i++)
        set_element(tensor, i, first + (double)i);
    return tensor;
}

bool counts_from(const rt_tensor *tensor, double first)
{
    for (int64_t i = 0; i < rt_tensor_element_count(tensor); i++) {
        if (element_at(tensor, i) != first + (double)i)
            return false;
    }
    return true;
}

bool holds_values(const rt_tensor *tensor, const double *values, size_t count)
{
    bool same = rt_tensor_element_count(tensor) == (int64_t)count;
    for (size_t i = 0; same && i < count; i++)
        same = element_at(tensor, (int64_t)i) == values[i];
    return same;
}
