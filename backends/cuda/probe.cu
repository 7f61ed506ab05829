/* If this compiles and links, so will the back end. */
#include <cuda.h>

#if CUDART_VERSION < 12050
#error "the back end needs CUDA 12.5 or later"
#endif

static __global__ void nothing()
{
}

extern "C" int probe(void)
{
    return cudaLaunchKernel((const void *)nothing, dim3(1), dim3(1), NULL, 0, NULL);
}
