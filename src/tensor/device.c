#include "tensor/device.h"

#include "retensor/dlpack.h"

#include <string.h>

static rt_device host = {.ops = {.name = "cpu", .dlpack_type = RT_DL_CPU}};
static rt_device meta = {.ops = {.name = "meta"}};

rt_device *rt_device_host(void)
{
    return &host;
}

rt_device *rt_device_meta(void)
{
    return &meta;
}

static bool is_counted(const rt_device *device)
{
    return device && device->ops.allocate;
}

rt_status rt_device_new(const rt_device_ops *ops, void *context, rt_device **out, rt_error *err)
{
    RT_TRY(rt_clear_output(out, err));
    rt_device_ops table;
    RT_TRY(rt_options_read(ops, 0, &table, sizeof table, err));
    if (!table.name || !table.allocate || !table.deallocate || !table.read || !table.write)
        return rt_fail(err, RT_ERR_ARG,
                       "a device needs a name, and allocate, deallocate, read and write functions");
    int batch_functions =
        !!table.can_copy + !!table.batch_new + !!table.batch_run + !!table.batch_free;
    if (batch_functions != 0 && batch_functions != 4)
        return rt_fail(
            err, RT_ERR_ARG,
            "a device needs all or none of can_copy, batch_new, batch_run and batch_free");

    size_t name_size = strlen(table.name) + 1;
    rt_device *device = rt_alloc(1, sizeof *device + name_size, err);
    if (!device)
        return RT_ERR_NOMEM;
    table.name = memcpy(device + 1, table.name, name_size);
    *device = (rt_device){table, context, 1};
    *out = device;
    return RT_OK;
}

rt_device *rt_device_retain(rt_device *device)
{
    if (is_counted(device))
        atomic_fetch_add_explicit(&device->references, 1, memory_order_relaxed);
    return device;
}

void rt_device_release(rt_device *device)
{
    if (!is_counted(device) || !rt_drop_reference(&device->references))
        return;
    if (device->ops.destroy)
        device->ops.destroy(device->context);
    free(device);
}

const char *rt_device_name(const rt_device *device)
{
    return device->ops.name;
}

void *rt_device_context(const rt_device *device, const rt_device_ops *ops)
{
    return device && ops && device->ops.allocate == ops->allocate ? device->context : NULL;
}

rt_status rt_device_outcome(const rt_device *device, rt_status status, const rt_error *said,
                            rt_error *err)
{
    if (status != RT_OK && err) {
        rt_error_set(err, status, "%s: %.*s", device->ops.name, (int)sizeof said->message - 1,
                     said->message[0] ? said->message : "the device failed");
        err->os_error = said->os_error;
    }
    return status;
}

static const char *block_name(const rt_storage *storage)
{
    return ((const rt_block *)storage)->device->ops.name;
}

static rt_status block_read(rt_storage *storage, uint64_t offset, void *bytes, size_t size,
                            rt_error *err)
{
    const rt_block *block = (const rt_block *)storage;
    const rt_device *device = block->device;
    if (!device->ops.read)
        return rt_fail(err, RT_ERR_ARG, "a tensor on meta has no values");
    rt_error said = {0};
    return rt_device_outcome(
        device, device->ops.read(device->context, block->address + offset, bytes, size, &said),
        &said, err);
}

static rt_status block_write(rt_storage *storage, uint64_t offset, const void *bytes, size_t size,
                             rt_error *err)
{
    const rt_block *block = (const rt_block *)storage;
    const rt_device *device = block->device;
    if (!device->ops.write)
        return RT_OK;
    rt_error said = {0};
    return rt_device_outcome(
        device, device->ops.write(device->context, block->address + offset, bytes, size, &said),
        &said, err);
}

static void block_destroy(rt_storage *storage)
{
    rt_block *block = (rt_block *)storage;
    if (block->release)
        block->release(block->release_context);
    rt_device_release(block->device);
    free(block);
}

const rt_block *rt_storage_as_block(const rt_storage *storage)
{
    return storage && storage->ops->name == block_name ? (const rt_block *)storage : NULL;
}

rt_block *rt_block_wrap(rt_device *device, void *address, uint64_t size, rt_error *err)
{
    static const rt_storage_ops ops = {block_name, block_read, block_write, block_destroy};
    rt_block *block = rt_alloc(1, sizeof *block, err);
    if (block)
        *block = (rt_block){
            .storage = {&ops, device == &host ? address : NULL, size, 1},
            .device = rt_device_retain(device),
            .address = address,
        };
    return block;
}

static void deallocate(void *context)
{
    const rt_block *block = context;
    if (block->device == &host)
        free(block->address);
    else
        block->device->ops.deallocate(block->device->context, block->address);
}

static rt_status allocate(const rt_device *device, rt_block *block, rt_error *err)
{
    if (device == &host) {
        block->address = block->storage.bytes = rt_alloc_buffer(block->storage.size, err);
        return block->address ? RT_OK : RT_ERR_NOMEM;
    }
    void *address = NULL;
    rt_error said = {0};
    rt_status status = device->ops.allocate(device->context, block->storage.size, &address, &said);
    block->address = address;
    return rt_device_outcome(device, status, &said, err);
}

rt_status rt_block_new(rt_device *device, uint64_t size, rt_block **out, rt_error *err)
{
    bool takes_memory = device == &host || (device->ops.allocate && size);
    rt_block *block = *out = rt_block_wrap(device, NULL, size, err);
    if (!block)
        return RT_ERR_NOMEM;
    if (!takes_memory)
        return RT_OK;
    rt_status status = allocate(device, block, err);
    if (status != RT_OK) {
        block_destroy(&block->storage);
        *out = NULL;
        return status;
    }
    block->release = deallocate;
    block->release_context = block;
    return RT_OK;
}
