/* Small values, between C and Python. */
#include "extension.h"

#include <string.h>

int as_ints(PyObject *bytes, void *out)
{
    const char *data;
    Py_ssize_t size;
    if (!PyArg_Parse(bytes, "y#", &data, &size))
        return false;
    *(rt_ints *)out = (rt_ints){(const int64_t *)data, (size_t)size / sizeof(int64_t)};
    return true;
}

PyObject *new_text(const char *text)
{
    if (!text)
        Py_RETURN_NONE;
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "surrogateescape");
}

void set_item(PyObject **tuple, size_t index, PyObject *item)
{
    if (item)
        PyTuple_SET_ITEM(*tuple, (Py_ssize_t)index, item);
    else
        Py_CLEAR(*tuple);
}

PyObject *new_shape(int ndim, const int64_t *shape)
{
    PyObject *tuple = PyTuple_New(ndim);
    for (size_t d = 0; tuple && d < (size_t)ndim; d++)
        set_item(&tuple, d, PyLong_FromLongLong(shape[d]));
    return tuple;
}

PyObject *new_lines(const char *const *lines, size_t count)
{
    PyObject *tuple = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; tuple && i < count; i++)
        set_item(&tuple, i, new_text(lines[i]));
    return tuple;
}
