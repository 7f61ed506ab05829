/* Reading what one call of torch.save wrote: an object, and the storages that its tensors view. */
#ifndef RT_FORMATS_TORCH_ARCHIVE_H
#define RT_FORMATS_TORCH_ARCHIVE_H

#include "catalog/catalog.h"
#include "containers/pickle.h"

typedef struct rt_torch_archive rt_torch_archive;

/* Opens the archive, zip or legacy, that fills a range of `file`. Nodes, shapes and strides live
 * until it is closed; storages live on in the catalog's keeper. */
rt_status rt_torch_open(rt_catalog *catalog, rt_file *file, uint64_t offset, uint64_t size,
                        rt_torch_archive **out, rt_error *err);
void rt_torch_close(rt_torch_archive *archive);

const rt_node *rt_torch_root(const rt_torch_archive *archive);

typedef struct rt_torch_tensor {
    rt_dtype dtype;
    int ndim;
    const int64_t *shape;
    rt_view view; /* It lies within its storage, and has strides. */
} rt_torch_tensor;

/* Whether Python would make a tensor of any kind of this node, which may be NULL. */
bool rt_torch_is_tensor(const rt_node *node);

/* Fails unless `node`, which may be NULL, is a tensor or a parameter with dense values of its own.
 * Messages name the file, and call the tensor `name`. */
rt_status rt_torch_tensor_of(rt_torch_archive *archive, const rt_node *node, const char *name,
                             rt_torch_tensor *out, rt_error *err);

/* The type that a global such as torch.bfloat16 names, or RT_DTYPE_NONE. The last dimension of an
 * RT_F4 tensor is twice the one that PyTorch records; rt_torch_tensor_of() doubles it. */
rt_dtype rt_torch_dtype_of(const rt_node *node);

/* A tensor subclass that has no values of its own, such as DTensor. */
typedef struct rt_torch_wrapper {
    const rt_node *type;  /* A global. */
    const rt_node *args;  /* Class, dtype, size, stride, offset, layout, device, requires_grad. */
    const rt_node *state; /* For rt_node_field(), unless the class chose another form. */
} rt_torch_wrapper;

/* False if `node` is no such thing. */
bool rt_torch_wrapper_of(const rt_node *node, rt_torch_wrapper *out);

#endif
