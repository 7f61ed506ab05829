/* Tensors in a pickle are calls of PyTorch's functions. The ones with dense values are:
 *
 *   _rebuild_tensor(storage, offset, size, stride)
 *   _rebuild_tensor_v2(those four, requires_grad, hooks[, flags])
 *   _rebuild_tensor_v3(those six, dtype[, flags])
 *   _rebuild_parameter(tensor, requires_grad, hooks), and _with_state(those, attributes)
 *   _rebuild_from_type_v2(function, class, the function's arguments, attributes) */
#include "formats/torch/internal.h"

#include "base/names.h"
#include "base/numbers.h"
#include "kernels/kernels.h"

#include <inttypes.h>
#include <string.h>

enum {
    LONGEST_KEY = 255,
    MOST_WRAPPINGS = 8
};

/* A type's own class comes first. The quantised ones only give a width, for the legacy form. */
static const struct {
    const char *name;
    rt_dtype dtype;
} storage_classes[] = {
    {"FloatStorage", RT_F32},        {"BFloat16Storage", RT_BF16},
    {"HalfStorage", RT_F16},         {"DoubleStorage", RT_F64},
    {"LongStorage", RT_I64},         {"IntStorage", RT_I32},
    {"ShortStorage", RT_I16},        {"CharStorage", RT_I8},
    {"ByteStorage", RT_U8},          {"BoolStorage", RT_BOOL},
    {"ComplexFloatStorage", RT_C64}, {"UntypedStorage", RT_U8},
    {"_UntypedStorage", RT_U8},      {"ComplexDoubleStorage", RT_C128},
    {"QInt8Storage", RT_I8},         {"QUInt8Storage", RT_U8},
    {"QInt32Storage", RT_I32},       {"QUInt4x2Storage", RT_U8},
    {"QUInt2x4Storage", RT_U8},
};

static const struct {
    const char *function, *description;
} refusals[] = {
    {"_rebuild_sparse", "a sparse tensor; save its to_dense() instead"},
    {"_rebuild_qtensor", "a quantised (quantized) tensor; save its dequantize() instead"},
    {"_rebuild_meta", "a meta tensor, which has no values"},
    {"_rebuild_nested", "a nested tensor; save its unbind() instead"},
    {"_rebuild_njt", "a nested tensor; save its unbind() instead"},
};

const char *rt_torch_storage_class(rt_dtype dtype)
{
    for (size_t i = 0; i < RT_COUNT_OF(storage_classes); i++) {
        if (storage_classes[i].dtype == dtype)
            return storage_classes[i].name;
    }
    return NULL;
}

/* The name, without its module, of a global or a callee that belongs to PyTorch; otherwise "". */
static const char *torch_name(const rt_node *node)
{
    const char *name = rt_node_class(node);
    return name && rt_starts_with(name, "torch.") ? strrchr(name, '.') + 1 : "";
}

rt_dtype rt_torch_dtype_of(const rt_node *node)
{
    bool is_in_torch = rt_node_is(node, RT_NODE_GLOBAL) && rt_starts_with(node->bytes, "torch.");
    return is_in_torch ? rt_dtype_from_torch_name(node->bytes + strlen("torch.")) : RT_DTYPE_NONE;
}

static bool to_bytes(const rt_node *count, uint64_t width, uint64_t *out)
{
    return rt_node_is(count, RT_NODE_INTEGER) && count->integer >= 0 &&
           !rt_mul_overflows((uint64_t)count->integer, width, out);
}

/* Reads ("storage", class, key, device, count), then perhaps a view's (key, offset, count). */
bool rt_torch_storage_id(const rt_node *node, rt_storage_id *out)
{
    const rt_node *id = rt_node_is(node, RT_NODE_PERSISTENT) ? node->id : NULL;
    const rt_node *key = rt_node_item(id, 2), *start = rt_node_item(rt_node_item(id, 5), 1);
    const char *name = torch_name(rt_node_item(id, 1));
    *out = (rt_storage_id){key && key->count <= LONGEST_KEY ? rt_node_text(key) : NULL};
    for (size_t i = 0; !out->dtype && i < RT_COUNT_OF(storage_classes); i++) {
        if (strcmp(name, storage_classes[i].name) == 0)
            out->dtype = storage_classes[i].dtype;
    }
    return out->key && out->dtype &&
           to_bytes(rt_node_item(id, 4), rt_dtype_size(out->dtype), &out->size) &&
           (!start || to_bytes(start, rt_dtype_size(out->dtype), &out->start));
}

bool rt_torch_is_tensor(const rt_node *node)
{
    const char *name = rt_node_is(node, RT_NODE_OBJECT) ? torch_name(node) : "";
    return rt_starts_with(name, "_rebuild_") ||
           (strcmp(name, "Parameter") == 0 && rt_node_argument(node, 0));
}

const rt_node *rt_torch_attributes(const rt_node *node)
{
    const char *name = torch_name(node);
    bool has_them =
        rt_starts_with(name, "_rebuild_from_type") || rt_starts_with(name, "_rebuild_parameter");
    return has_them ? rt_node_argument(node, 3) : NULL;
}

/* The call that makes a tensor's values, and the class and state that were put around it. */
typedef struct recipe {
    const char *function;
    const rt_node *args;
    const rt_node *type, *state;
} recipe;

static bool passes_on_tensor(const char *function)
{
    return rt_starts_with(function, "_rebuild_parameter") || strcmp(function, "Parameter") == 0 ||
           strcmp(function, "_rebuild_device_tensor_from_cpu_tensor") == 0;
}

static recipe unwrap(const rt_node *node)
{
    recipe made = {""};
    for (int i = 0; i < MOST_WRAPPINGS && node && rt_torch_is_tensor(node); i++) {
        made = (recipe){torch_name(node), node->object->args};
        if (rt_starts_with(made.function, "_rebuild_from_type"))
            made = (recipe){torch_name(rt_node_argument(node, 0)), rt_node_argument(node, 2),
                            rt_node_argument(node, 1), rt_node_argument(node, 3)};
        node = passes_on_tensor(made.function) ? rt_node_item(made.args, 0) : NULL;
    }
    return made;
}

rt_torch_traits rt_torch_traits_of(const rt_node *node)
{
    bool is_parameter = rt_starts_with(torch_name(node), "_rebuild_parameter");
    const rt_node *flag =
        is_parameter ? rt_node_argument(node, 1) : rt_node_item(unwrap(node).args, 4);
    return (rt_torch_traits){is_parameter, rt_node_is(flag, RT_NODE_BOOL) && flag->integer};
}

bool rt_torch_wrapper_of(const rt_node *node, rt_torch_wrapper *out)
{
    recipe made = unwrap(node);
    *out = (rt_torch_wrapper){made.type ? made.type : rt_node_item(made.args, 0), made.args,
                              made.state};
    return strcmp(made.function, "_rebuild_wrapper_subclass") == 0;
}

/* The messages from here on lack the file and the tensor. */

static rt_status refuse(const rt_node *node, const char *function, rt_error *err)
{
    rt_torch_wrapper wrapper;
    if (rt_torch_wrapper_of(node, &wrapper) && rt_node_class(wrapper.type)) {
        const char *type = rt_node_class(wrapper.type);
        if (rt_starts_with(type, "torch.distributed."))
            return rt_fail(err, RT_ERR_UNSUPPORTED,
                           "is a %s, so this file holds only one rank's part of it; name the "
                           "folder that has every rank's file",
                           strrchr(type, '.') + 1);
        return rt_fail(err, RT_ERR_UNSUPPORTED,
                       "is a %s, a tensor subclass whose values only its own code can give", type);
    }
    for (size_t i = 0; i < RT_COUNT_OF(refusals); i++) {
        if (rt_starts_with(function, refusals[i].function))
            return rt_fail(err, RT_ERR_UNSUPPORTED, "is %s", refusals[i].description);
    }
    if (!*function)
        return rt_fail(err, RT_ERR_FORMAT, "is missing, or is no tensor");
    return rt_fail(err, RT_ERR_UNSUPPORTED, "is made by %s, which retensor does not read",
                   function);
}

static rt_status read_flags(const rt_node *flags, unsigned *fixups, rt_error *err)
{
    const rt_node *conjugate = NULL, *negate = NULL;
    if (rt_node_pair_count(flags) <= 2) {
        conjugate = rt_node_get(flags, "conj");
        negate = rt_node_get(flags, "neg");
    }
    if (rt_node_pair_count(flags) != (size_t)(conjugate != NULL) + (negate != NULL))
        return rt_fail(err, RT_ERR_UNSUPPORTED, "has flags other than conj and neg");
    *fixups = (rt_node_is(conjugate, RT_NODE_BOOL) && conjugate->integer ? RT_FIXUP_CONJUGATE : 0) |
              (rt_node_is(negate, RT_NODE_BOOL) && negate->integer ? RT_FIXUP_NEGATE : 0);
    return RT_OK;
}

/* A tensor as its arguments give it, before its storage is found. */
typedef struct dense {
    rt_storage_id id;
    rt_dtype dtype;
    int ndim;
    int64_t shape[RT_MAX_DIMS], strides[RT_MAX_DIMS];
    uint64_t offset;
    unsigned fixups;
} dense;

/* PyTorch counts pairs of 4-bit values, and we count the values. */
static rt_status unpair(dense *tensor, rt_error *err)
{
    if (!tensor->ndim)
        tensor->shape[tensor->ndim++] = 1;
    int last = tensor->ndim - 1;
    if (tensor->shape[last] > 1 && tensor->strides[last] != 1)
        return rt_fail(err, RT_ERR_UNSUPPORTED,
                       "is float4_e2m1fn_x2 with a strided last dimension; save its contiguous()");
    bool overflows = rt_mul_overflows(tensor->shape[last], 2, &tensor->shape[last]);
    for (int d = 0; d < last; d++)
        overflows |= rt_mul_overflows(tensor->strides[d], 2, &tensor->strides[d]);
    tensor->strides[last] = 1;
    return overflows ? rt_fail(err, RT_ERR_FORMAT, "its size is too large") : RT_OK;
}

static rt_status read_dense(const rt_node *node, dense *out, rt_error *err)
{
    recipe made = unwrap(node);
    const rt_node *args = made.args, *size = rt_node_item(args, 2);
    bool is_v3 = strcmp(made.function, "_rebuild_tensor_v3") == 0;
    if (!is_v3 && strcmp(made.function, "_rebuild_tensor_v2") != 0 &&
        strcmp(made.function, "_rebuild_tensor") != 0)
        return refuse(node, made.function, err);
    if (!rt_torch_storage_id(rt_node_item(args, 0), &out->id))
        return rt_fail(err, RT_ERR_FORMAT, "its storage has no valid type, key and length");

    const rt_node *dtype = rt_node_item(args, 6);
    out->dtype = is_v3 ? rt_torch_dtype_of(dtype) : out->id.dtype;
    if (!out->dtype)
        return rt_fail(err, RT_ERR_UNSUPPORTED, "has the dtype %s, which retensor does not read",
                       rt_node_class(dtype) ? rt_node_class(dtype) : "None");
    if (rt_node_length(size) > RT_MAX_DIMS)
        return rt_fail(err, RT_ERR_LIMIT, "%zu dimensions exceed the limit of %d",
                       rt_node_length(size), RT_MAX_DIMS);
    out->ndim = rt_node_sizes(size, RT_MAX_DIMS, out->shape);
    if (out->ndim < 0 ||
        rt_node_sizes(rt_node_item(args, 3), RT_MAX_DIMS, out->strides) != out->ndim ||
        !to_bytes(rt_node_item(args, 1), rt_dtype_bytes(out->dtype, 1), &out->offset) ||
        rt_add_overflows(out->offset, out->id.start, &out->offset))
        return rt_fail(err, RT_ERR_FORMAT, "has no valid size, strides and offset");
    if (out->dtype == RT_F4)
        RT_TRY(unpair(out, err));
    RT_TRY(rt_shape_check(out->dtype, out->ndim, out->shape, err));
    return read_flags(rt_node_item(args, is_v3 ? 7 : 6), &out->fixups, err);
}

static rt_status check_bounds(const dense *tensor, const rt_view *view, rt_error *err)
{
    if (view->storage->size < tensor->id.size)
        return rt_fail(err, RT_ERR_FORMAT,
                       "its storage should have %" PRIu64 " bytes, but has only %" PRIu64,
                       tensor->id.size, view->storage->size);
    if (!rt_volume(tensor->ndim, tensor->shape) ||
        rt_view_fits(view, tensor->dtype, tensor->ndim, tensor->shape))
        return RT_OK;
    return rt_fail(err, RT_ERR_FORMAT,
                   "shape %s with strides %s from byte %" PRIu64
                   " reaches past the end of its storage's %" PRIu64 " bytes",
                   rt_show_dims(tensor->ndim, tensor->shape).text,
                   rt_show_dims(tensor->ndim, tensor->strides).text, view->offset,
                   view->storage->size);
}

static rt_status blame(const rt_torch_archive *archive, const char *name, rt_status status,
                       rt_error *err)
{
    if (status != RT_OK)
        rt_error_prefix(err, "%s: tensor '%s': ", rt_file_name(archive->file), name);
    return status;
}

rt_status rt_torch_tensor_of(rt_torch_archive *archive, const rt_node *node, const char *name,
                             rt_torch_tensor *out, rt_error *err)
{
    dense tensor = {0};
    rt_storage *storage;
    RT_TRY(blame(archive, name, read_dense(node, &tensor, err), err));
    RT_TRY(rt_torch_storage(archive, tensor.id.key, name, &storage, err));
    if (archive->is_big_endian && rt_dtype_size(tensor.dtype) > 1)
        tensor.fixups |= RT_FIXUP_BYTESWAP;

    size_t ndim = (size_t)tensor.ndim;
    const int64_t *shape = rt_arena_copy(&archive->arena, tensor.shape, ndim, sizeof *shape, err);
    const int64_t *strides =
        rt_arena_copy(&archive->arena, tensor.strides, ndim, sizeof *strides, err);
    if (!shape || !strides)
        return RT_ERR_NOMEM;
    *out = (rt_torch_tensor){
        tensor.dtype, tensor.ndim, shape, {storage, tensor.offset, strides, tensor.fixups}};
    return blame(archive, name, check_bounds(&tensor, &out->view, err), err);
}
