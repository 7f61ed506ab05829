#include "extension.h"

bool read_flag(PyObject *options, const char *key, uint32_t bit, uint32_t *flags)
{
    PyObject *value = PyDict_GetItemString(options, key);
    int truth = value ? PyObject_IsTrue(value) : 0;
    *flags |= truth > 0 ? bit : 0;
    return truth >= 0;
}

bool read_count(PyObject *options, const char *key, uint64_t *out)
{
    PyObject *value = PyDict_GetItemString(options, key);
    if (value)
        *out = PyLong_AsUnsignedLongLong(value);
    return !PyErr_Occurred();
}

bool read_text(PyObject *options, const char *key, const char **out)
{
    PyObject *value = PyDict_GetItemString(options, key);
    return !value || PyArg_Parse(value, "y", out);
}

/* The option is a list of bytes. Its array of pointers joins the list, to be freed with it, and
 * takes the place of an earlier job's. */
bool read_texts(PyObject *options, const char *key, const char *const **out)
{
    PyObject *list = PyDict_GetItemString(options, key);
    if (!list)
        return true;
    Py_ssize_t count = PyList_Size(list);
    if (count < 0)
        return false;
    if (count && PyByteArray_Check(PyList_GET_ITEM(list, count - 1)) &&
        PySequence_DelItem(list, --count) < 0)
        return false;
    SCOPED PyObject *room =
        PyByteArray_FromStringAndSize(NULL, (count + 1) * (Py_ssize_t)sizeof(char *));
    if (!room)
        return false;
    const char **texts = (const char **)PyByteArray_AS_STRING(room);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!PyArg_Parse(PyList_GET_ITEM(list, i), "y", &texts[i]))
            return false;
    }
    texts[count] = NULL;
    *out = texts;
    return PyList_Append(list, room) == 0;
}

bool read_dtype(PyObject *options, const char *key, rt_dtype *out)
{
    const char *name = NULL;
    rt_error err;
    return read_text(options, key, &name) &&
           (!name || succeeded(rt_dtype_parse(name, out, &err), &err));
}

bool read_layout(PyObject *options, const char *key, const rt_layout **out)
{
    PyObject *value = PyDict_GetItemString(options, key);
    return !value || as_layout(value, (void *)out);
}

bool read_convert_options(PyObject *options, job *work, rt_convert_opts *out)
{
    *out = (rt_convert_opts){sizeof *out, .run = &work->run};
    uint64_t tp = 0;
    if (!read_count(options, "tp", &tp))
        return false;
    out->tp = tp > UINT32_MAX ? UINT32_MAX : (uint32_t)tp;
    return job_init(work, options) && read_flag(options, "force", RT_CONVERT_FORCE, &out->flags) &&
           read_flag(options, "dry_run", RT_CONVERT_DRY_RUN, &out->flags) &&
           read_flag(options, "no_sync", RT_CONVERT_NO_SYNC, &out->flags) &&
           read_text(options, "to", &out->format) && read_text(options, "select", &out->select) &&
           read_texts(options, "include", &out->include) &&
           read_texts(options, "exclude", &out->exclude) &&
           read_texts(options, "rename", &out->rename) &&
           read_texts(options, "keep_dtype", &out->keep_dtype) &&
           read_texts(options, "rules", &out->rules) &&
           read_layout(options, "layout", &out->layout) &&
           read_count(options, "max_file_size", &out->max_file_size) &&
           read_dtype(options, "dtype", &out->dtype);
}
