/* What the tests of the CUDA device share, on a GPU or on the mock. They reach its memory through
 * the runtime, on the caller's stream, and use none of the library's copying code to judge it. */
#ifndef TESTS_CUDA_GPU_SUPPORT_H
#define TESTS_CUDA_GPU_SUPPORT_H

#include "retensor/cuda.h"
#include "support/modules.h"

#include <cuda_runtime_api.h>

#define require_cuda(call) require((call) == cudaSuccess)

/* GPU 0, on a stream that does not wait for the default one. */
extern rt_device *gpu;
extern cudaStream_t stream;

int open_gpu(void **state);
int close_gpu(void **state);
#define GPU_TEST(test) cmocka_unit_test_setup_teardown(test, open_gpu, close_gpu)

/* These copy bytes after what `stream` holds, and wait for them. */
void put(void *address, const void *bytes, size_t size);
void get(const void *address, void *bytes, size_t size);

/* Copies of a tensor with the same strides, which are not negative. mirror() takes its argument's
 * reference. */
rt_tensor *mirror(rt_tensor *on_host);
rt_tensor *fetch(const rt_tensor *on_gpu);

/* Whether a tensor is on the GPU, has this dtype, and holds first, first + 1, ... */
bool gpu_counts_from(const rt_tensor *tensor, rt_dtype dtype, double first);

/* Holds `stream` back for a while, so that work which does not follow it goes wrong. */
void stall(void);

#endif
