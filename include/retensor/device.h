/* Devices: where tensors' memory lies. Every function here is safe to call from any thread. */
#ifndef RETENSOR_DEVICE_H
#define RETENSOR_DEVICE_H

#include "retensor/error.h"

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct rt_device rt_device;

/* Ordinary memory. */
RT_API rt_device *rt_device_host(void);

/* No memory at all: a tensor here has a shape and a dtype, but no values. */
RT_API rt_device *rt_device_meta(void);

/* What retensor needs of a device. The host adds byte offsets to the device's addresses, but never
 * follows them. Several threads call these at once; each call returns once its work is done, and
 * describes a failure in `err`, which is never NULL. No size is zero. */
typedef struct rt_device_ops {
    uint32_t struct_size;
    uint32_t flags;      /* None yet. */
    const char *name;    /* For messages, such as "cuda:0". It is copied. */
    int32_t dlpack_type; /* A DLDeviceType, or 0 if DLPack has none for this device. */
    int32_t dlpack_id;
    rt_status (*allocate)(void *context, size_t size, void **address, rt_error *err);
    void (*deallocate)(void *context, void *address);
    rt_status (*read)(void *context, const void *address, void *bytes, size_t size, rt_error *err);
    rt_status (*write)(void *context, void *address, const void *bytes, size_t size, rt_error *err);
    /* Optional. Called once the device is released and none of its memory is left. */
    void (*destroy)(void *context);
} rt_device_ops;
/* clang-format off */
#define RT_DEVICE_OPS_INIT {sizeof(rt_device_ops), 0, NULL, 0, 0, NULL, NULL, NULL, NULL, NULL}
/* clang-format on */

/* Makes a device that passes `context` to `ops`. Two devices are the same if their handles are.
 * Ownership: release `*out` with rt_device_release(); its tensors keep it alive. After a failure,
 *   `destroy` has not been called.
 * Errors: RT_ERR_ARG, RT_ERR_NOMEM. */
RT_API RT_NODISCARD rt_status rt_device_new(const rt_device_ops *ops, void *context,
                                            rt_device **out, rt_error *err);

/* These do nothing to the host and to meta, which last for ever. */
RT_API rt_device *rt_device_retain(rt_device *device);
RT_API void rt_device_release(rt_device *device);

RT_API const char *rt_device_name(const rt_device *device);

#ifdef __cplusplus
}
#endif
#endif
