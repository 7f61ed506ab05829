/* Slicing and merging.  */
#include "extension.h"

static int as_optional_layout(PyObject *object, void *out)
{
    *(rt_layout **)out = NULL;
    return object == Py_None || as_layout(object, out);
}

PyObject *py_strategy(PyObject *Py_UNUSED(module), PyObject *args)
{
    rt_strategy_item item = {sizeof item};
    long long field, shard_size;
    if (!PyArg_ParseTuple(args, "sO&O&O&O&LL", &item.name, as_ints, &item.dev_mat, as_ints,
                          &item.tensor_map, as_ints, &item.tuple_sizes, as_ints,
                          &item.param_split_shape, &field, &shard_size))
        return NULL;
    item.field = field;
    item.opt_weight_shard_size = shard_size;
    rt_layout *layout;
    rt_error err;
    bool ok = succeeded(rt_layout_from_strategy(&item, 1, &layout, &err), &err);
    return ok ? new_layout(layout) : NULL;
}

PyObject *py_meta_tensor(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    rt_ints shape;
    rt_dtype dtype;
    rt_tensor *tensor;
    rt_error err;
    bool ok = PyArg_ParseTuple(args, "sO&", &name, as_ints, &shape) &&
              succeeded(rt_dtype_parse(name, &dtype, &err), &err) &&
              succeeded(rt_tensor_empty(dtype, (int)shape.count, shape.items, rt_device_meta(),
                                        &tensor, &err),
                        &err);
    return ok ? new_tensor(tensor) : NULL;
}

PyObject *py_slice(PyObject *Py_UNUSED(module), PyObject *args)
{
    tensor_object *whole;
    rt_ints dev_mat, tensor_map;
    int rank;
    job work;
    if (!PyArg_ParseTuple(args, "O!O&O&i", &tensor_type, &whole, as_ints, &dev_mat, as_ints,
                          &tensor_map, &rank))
        return NULL;
    rt_tensor *out;
    job_init_defaults(&work);
    job_begin(&work);
    rt_status status =
        rt_slice_tensor(whole->tensor, dev_mat, tensor_map, rank, &work.run, &out, &work.err);
    return job_end(&work, status) ? new_tensor(out) : NULL;
}

PyObject *py_slice_layerwise(PyObject *Py_UNUSED(module), PyObject *args)
{
    tensor_object *loaded, *current;
    int rank, world;
    job work;
    if (!PyArg_ParseTuple(args, "O!O!ii", &tensor_type, &loaded, &tensor_type, &current, &rank,
                          &world))
        return NULL;
    rt_tensor *out;
    job_init_defaults(&work);
    job_begin(&work);
    rt_status status = rt_slice_layerwise(loaded->tensor, current->tensor, rank, world, &work.run,
                                          &out, &work.err);
    return job_end(&work, status) ? new_tensor(out) : NULL;
}

PyObject *py_merge_and_split(PyObject *Py_UNUSED(module), PyObject *args)
{
    batch *slices;
    rt_layout *train, *predict;
    int rank;
    PyObject *options;
    job work;
    if (!PyArg_ParseTuple(args, "O!O&O&iO!", &batch_type, &slices, as_optional_layout, &train,
                          as_optional_layout, &predict, &rank, &PyDict_Type, &options) ||
        !job_init(&work, options))
        return NULL;
    rt_tensor *out;
    job_begin(&work);
    rt_status status =
        rt_slice_merge_and_split((const rt_tensor *const *)slices->tensors, slices->count, train,
                                 predict, rank, &work.run, &out, &work.err);
    if (!job_end(&work, status))
        return NULL;
    return out ? new_tensor(out) : Py_NewRef(Py_None);
}
