/* The CUDA runtime's errors and memory. */
#include "gpu.h"

rt_status rt_cuda_check(cudaError_t result, const char *doing, rt_error *err)
{
    if (result == cudaSuccess)
        return RT_OK;
    return rt_fail(err, result == cudaErrorMemoryAllocation ? RT_ERR_NOMEM : RT_ERR_IO,
                   "cannot %s: %s", doing, cudaGetErrorString(result));
}

rt_status rt_cuda_allocate(const rt_cuda_gpu *gpu, size_t size, void **address, rt_error *err)
{
    cudaError_t result =
        gpu->has_pools ? cudaMallocAsync(address, size, gpu->stream) : cudaMalloc(address, size);
    if (result == cudaSuccess)
        return RT_OK;
    *address = NULL;
    rt_status status = rt_cuda_check(result, "allocate", err);
    rt_error_append(err, " (%zu bytes)", size);
    return status;
}

/* These fail only if the context is broken or the process is ending, and the memory goes with it.
 */
void rt_cuda_free(const rt_cuda_gpu *gpu, void *address)
{
    if (gpu->has_pools) {
        cudaFreeAsync(address, gpu->stream);
        return;
    }
    cudaStreamSynchronize(gpu->stream); /* cudaFree() "may" wait, but does not promise to. */
    cudaFree(address);
}
