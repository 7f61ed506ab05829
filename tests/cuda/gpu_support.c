#include "gpu_support.h"

#include <string.h>
#include <unistd.h>

rt_device *gpu;
cudaStream_t stream;

int open_gpu(void **state)
{
    (void)state;
    require_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    require_ok(rt_cuda_open(0, stream, &gpu, &test_error));
    return 0;
}

int close_gpu(void **state)
{
    (void)state;
    require_ok(rt_cuda_synchronize(gpu, &test_error));
    rt_device_release(gpu);
    require_cuda(cudaStreamDestroy(stream));
    return 0;
}

void put(void *address, const void *bytes, size_t size)
{
    void *pinned;
    require_cuda(cudaMallocHost(&pinned, size));
    memcpy(pinned, bytes, size);
    require_cuda(cudaMemcpyAsync(address, pinned, size, cudaMemcpyHostToDevice, stream));
    require_cuda(cudaStreamSynchronize(stream));
    require_cuda(cudaFreeHost(pinned));
}

void get(const void *address, void *bytes, size_t size)
{
    void *pinned;
    require_cuda(cudaMallocHost(&pinned, size));
    require_cuda(cudaMemcpyAsync(pinned, address, size, cudaMemcpyDeviceToHost, stream));
    require_cuda(cudaStreamSynchronize(stream));
    memcpy(bytes, pinned, size);
    require_cuda(cudaFreeHost(pinned));
}

static rt_tensor *alike(const rt_tensor *model, rt_device *device, size_t *size)
{
    int ndim = rt_tensor_ndim(model);
    const int64_t *shape = rt_tensor_shape(model), *strides = rt_tensor_strides(model);
    int64_t length = 1;
    for (int d = 0; d < ndim; d++)
        length += (shape[d] - 1) * strides[d];
    *size = (size_t)length * rt_dtype_bits(rt_tensor_dtype(model)) / 8;
    rt_tensor *memory, *view, *tensor;
    require_ok(rt_tensor_empty(rt_tensor_dtype(model), 1, &length, device, &memory, &test_error));
    require_ok(rt_tensor_view(memory, 0, ndim, shape, strides, &view, &test_error));
    require_ok(rt_tensor_detach(view, &tensor, &test_error));
    RELEASE(view, memory);
    return tensor;
}

rt_tensor *mirror(rt_tensor *on_host)
{
    size_t size;
    rt_tensor *on_gpu = alike(on_host, gpu, &size);
    put(rt_tensor_data(on_gpu), rt_tensor_data(on_host), size);
    rt_tensor_release(on_host);
    return on_gpu;
}

rt_tensor *fetch(const rt_tensor *on_gpu)
{
    require(rt_tensor_device(on_gpu) == gpu);
    size_t size;
    rt_tensor *on_host = alike(on_gpu, NULL, &size);
    get(rt_tensor_data(on_gpu), rt_tensor_data(on_host), size);
    return on_host;
}

bool gpu_counts_from(const rt_tensor *tensor, rt_dtype dtype, double first)
{
    rt_tensor *copy = fetch(tensor);
    bool right = rt_tensor_dtype(copy) == dtype && counts_from(copy, first);
    rt_tensor_release(copy);
    return right;
}

static void doze(void *unused)
{
    (void)unused;
    usleep(50 * 1000);
}

void stall(void)
{
    require_cuda(cudaLaunchHostFunc(stream, doze, NULL));
}
