/* Tensors for tests, and a device whose memory the host cannot touch. */
#ifndef TESTS_SUPPORT_TENSORS_H
#define TESTS_SUPPORT_TENSORS_H

#include "retensor/tensor.h"
#include "support/check.h"

#include <stdatomic.h>

enum {
    SEALED_DLPACK_TYPE = 12 /* kDLExtDev */
};

/* Following one of this device's addresses is a segmentation fault. */
typedef struct sealed_device {
    rt_device *handle;
    atomic_size_t blocks; /* Allocated and not yet freed. */
    atomic_size_t reads, writes;
    atomic_bool broken; /* Set it to make reads and writes fail with RT_ERR_IO. */
    bool destroyed;
} sealed_device;

void sealed_open(sealed_device *device);
/* Requires that no tensor is left on it. */
void sealed_close(sealed_device *device);

/* Gives both `ndim` and `shape`, as in rt_tensor_empty(RT_F32, SHAPE(2, 3), ...). */
#define SHAPE(...) (int)(sizeof(DIMS(__VA_ARGS__)) / sizeof(int64_t)), DIMS(__VA_ARGS__)
#define DIMS(...) ((const int64_t[]){__VA_ARGS__})

/* A new tensor on the host (NULL) or a sealed device that holds first, first + 1, ... in row-major
 * order. `strides` are NULL for row-major, or not negative. The dtype is F32, F64, I32, I64 or, for
 * values that it holds exactly, BF16. */
rt_tensor *counting_tensor(rt_dtype dtype, int ndim, const int64_t *shape, const int64_t *strides,
                           rt_device *device, double first);

void release_tensors(rt_tensor *const *tensors, size_t count);
#define RELEASE(...)                                                                               \
    release_tensors((rt_tensor *[]){__VA_ARGS__},                                                  \
                    sizeof((rt_tensor *[]){__VA_ARGS__}) / sizeof(rt_tensor *))

/* Element number `index` in row-major order. These use none of the library's copying code. */
double element_at(const rt_tensor *tensor, int64_t index);
void set_element(rt_tensor *tensor, int64_t index, double value);

/* Whether the tensor holds first, first + 1, ... */
bool counts_from(const rt_tensor *tensor, double first);

/* The tensor must hold exactly these values, in row-major order. */
#define require_values(tensor, ...)                                                                \
    require(holds_values(tensor, (const double[]){__VA_ARGS__},                                    \
                         sizeof((const double[]){__VA_ARGS__}) / sizeof(double)))
bool holds_values(const rt_tensor *tensor, const double *values, size_t count);

#endif
