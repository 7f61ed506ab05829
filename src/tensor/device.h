/* Devices, and the storage of live tensors. */
#ifndef RT_TENSOR_DEVICE_H
#define RT_TENSOR_DEVICE_H

#include "retensor/device.h"
#include "tensor/storage.h"

struct rt_device {
    rt_device_ops ops; /* The host and meta have no functions. */
    void *context;
    atomic_size_t references;
};

/* Passes on what a device's function `said`, under the device's name. */
rt_status rt_device_outcome(const rt_device *device, rt_status status, const rt_error *said,
                            rt_error *err);

/* A run of bytes on a device. On meta it has a size and an identity, but refuses to be read. */
typedef struct rt_block {
    rt_storage storage;
    rt_device *device;
    unsigned char *address;
    bool read_only;
    void (*release)(void *context); /* May be NULL. */
    void *release_context;
} rt_block;

/* Uninitialised memory. Drop either kind of block with rt_storage_release(). */
rt_status rt_block_new(rt_device *device, uint64_t size, rt_block **out, rt_error *err);

/* Someone else's memory, with no `release` yet. NULL when out of memory. */
rt_block *rt_block_wrap(rt_device *device, void *address, uint64_t size, rt_error *err);

/* NULL for any other kind of storage, and for none. */
const rt_block *rt_storage_as_block(const rt_storage *storage);

#endif
