/* What callers may ask of a tensor, and the attributes that make it a parameter. */
#include "tensor/tensor.h"

#include "base/text.h"

rt_dtype rt_tensor_dtype(const rt_tensor *tensor)
{
    return tensor->elements.dtype;
}

int rt_tensor_ndim(const rt_tensor *tensor)
{
    return tensor->elements.ndim;
}

const int64_t *rt_tensor_shape(const rt_tensor *tensor)
{
    return tensor->elements.shape;
}

const int64_t *rt_tensor_strides(const rt_tensor *tensor)
{
    return tensor->elements.strides;
}

int64_t rt_tensor_element_count(const rt_tensor *tensor)
{
    return rt_volume(tensor->elements.ndim, tensor->elements.shape);
}

rt_device *rt_tensor_device(const rt_tensor *tensor)
{
    return tensor->elements.block->device;
}

bool rt_tensor_is_read_only(const rt_tensor *tensor)
{
    return tensor->elements.block->read_only;
}

void *rt_tensor_data(const rt_tensor *tensor)
{
    unsigned char *address = tensor->elements.block->address;
    return address ? address + tensor->elements.offset : NULL;
}

const char *rt_tensor_name(const rt_tensor *tensor)
{
    return tensor->attributes.name;
}

rt_status rt_tensor_set_name(rt_tensor *tensor, const char *name, rt_error *err)
{
    RT_TRY(rt_tensor_check_given(tensor, "tensor", err));
    char *copy = name ? rt_alloc_string(name, err) : NULL;
    if (name && !copy)
        return RT_ERR_NOMEM;
    free(tensor->attributes.name);
    tensor->attributes.name = copy;
    return RT_OK;
}

rt_tensor *rt_tensor_grad(const rt_tensor *tensor)
{
    return tensor->attributes.grad;
}

rt_status rt_tensor_check_grad(const rt_tensor *tensor, const rt_tensor *grad, const char *name,
                               rt_error *err)
{
    const rt_elements *own = &tensor->elements, *its = &grad->elements;
    if (rt_tensors_agree_in_kind(tensor, grad))
        return RT_OK;
    return rt_fail(err, RT_ERR_ARG,
                   "tensor '%s': %s %s on %s cannot have a gradient of %s %s on %s", name,
                   rt_dtype_name(own->dtype), rt_show_dims(own->ndim, own->shape).text,
                   rt_device_name(own->block->device), rt_dtype_name(its->dtype),
                   rt_show_dims(its->ndim, its->shape).text, rt_device_name(its->block->device));
}

rt_status rt_tensor_set_grad(rt_tensor *tensor, rt_tensor *grad, rt_error *err)
{
    RT_TRY(rt_tensor_check_given(tensor, "tensor", err));
    if (grad)
        RT_TRY(rt_tensor_check_grad(tensor, grad, rt_tensor_label(tensor), err));
    for (const rt_tensor *link = grad; link; link = link->attributes.grad) {
        if (link == tensor)
            return rt_fail(err, RT_ERR_ARG, "tensor '%s' cannot be its own gradient",
                           rt_tensor_label(tensor));
    }
    rt_tensor *old = tensor->attributes.grad;
    tensor->attributes.grad = rt_tensor_retain(grad);
    rt_tensor_release(old);
    return RT_OK;
}

bool rt_tensor_requires_grad(const rt_tensor *tensor)
{
    return tensor->attributes.requires_grad;
}

rt_status rt_tensor_set_requires_grad(rt_tensor *tensor, bool requires_grad, rt_error *err)
{
    RT_TRY(rt_tensor_check_given(tensor, "tensor", err));
    if (requires_grad && !rt_dtype_can_require_grad(tensor->elements.dtype))
        return rt_fail(err, RT_ERR_ARG, "tensor '%s': %s cannot require a gradient",
                       rt_tensor_label(tensor), rt_dtype_name(tensor->elements.dtype));
    tensor->attributes.requires_grad = requires_grad;
    return RT_OK;
}

bool rt_tensor_layerwise_parallel(const rt_tensor *tensor)
{
    return tensor->attributes.layerwise_parallel;
}

void rt_tensor_set_layerwise_parallel(rt_tensor *tensor, bool layerwise_parallel)
{
    tensor->attributes.layerwise_parallel = layerwise_parallel;
}

void *rt_tensor_user_data(const rt_tensor *tensor)
{
    return tensor->attributes.user_data;
}

void rt_tensor_set_user_data(rt_tensor *tensor, void *user_data)
{
    tensor->attributes.user_data = user_data;
}
