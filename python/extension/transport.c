/* A transport whose exchange is a Python function. */
#include "extension.h"

#include <errno.h>

static const char TRANSPORT[] = "retensor.transport";

/* A list of (peer, memoryview). The views are good for this exchange only. */
static PyObject *new_messages(const rt_message *messages, size_t count)
{
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *item = Py_BuildValue(
            "iN", messages[i].peer,
            PyMemoryView_FromMemory(messages[i].bytes, (Py_ssize_t)messages[i].size, PyBUF_WRITE));
        if (item)
            PyList_SET_ITEM(list, (Py_ssize_t)i, item);
        else
            Py_CLEAR(list);
    }
    return list;
}

/* An ordinary exception becomes the library's error. Ctrl-C stays set, for job_end(). */
static rt_status take_exception(rt_error *err)
{
    if (!PyErr_ExceptionMatches(PyExc_Exception))
        return RT_ERR_CANCELLED;
    SCOPED PyObject *type = NULL, *value = NULL, *traceback = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    SCOPED PyObject *text = value ? PyObject_Str(value) : NULL;
    const char *message = text ? PyUnicode_AsUTF8(text) : NULL;
    if (message)
        snprintf(err->message, sizeof err->message, "%s", message);
    PyErr_Clear();
    err->os_error = ECONNABORTED;
    return RT_ERR_IO;
}

static rt_status call_exchange(PyObject *function, const rt_message *sends, size_t send_count,
                               const rt_message *receives, size_t receive_count, rt_error *err)
{
    SCOPED PyObject *outgoing = new_messages(sends, send_count);
    SCOPED PyObject *incoming = outgoing ? new_messages(receives, receive_count) : NULL;
    SCOPED PyObject *result =
        incoming ? PyObject_CallFunctionObjArgs(function, outgoing, incoming, NULL) : NULL;
    return result ? RT_OK : take_exception(err);
}

/* A job that an exception has stopped still tells the other ranks, so that one is set aside. */
static rt_status exchange(void *function, const rt_message *sends, size_t send_count,
                          const rt_message *receives, size_t receive_count, rt_error *err)
{
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    rt_status status = call_exchange(function, sends, send_count, receives, receive_count, err);
    if (type)
        PyErr_Restore(type, value, traceback);
    PyGILState_Release(gil);
    return status;
}

static void drop_function(void *function)
{
    Py_DECREF((PyObject *)function);
}

static void free_transport(PyObject *capsule)
{
    rt_transport_free(PyCapsule_GetPointer(capsule, TRANSPORT));
}

int as_transport(PyObject *capsule, void *transport)
{
    return (*(rt_transport **)transport = PyCapsule_GetPointer(capsule, TRANSPORT)) != NULL;
}

PyObject *py_transport(PyObject *Py_UNUSED(module), PyObject *args)
{
    static const rt_transport_ops ops = {sizeof ops, .exchange = exchange,
                                         .destroy = drop_function};
    PyObject *function;
    int rank, world_size;
    rt_transport *transport;
    rt_error err;
    if (!PyArg_ParseTuple(args, "Oii", &function, &rank, &world_size) ||
        !succeeded(rt_transport_new(&ops, function, rank, world_size, &transport, &err), &err))
        return NULL;
    Py_INCREF(function);
    PyObject *capsule = PyCapsule_New(transport, TRANSPORT, free_transport);
    if (!capsule)
        rt_transport_free(transport);
    return capsule;
}
