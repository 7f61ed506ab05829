/* Copies between two batches, planned once. */
#include "extension.h"

typedef struct plan_object {
    PyObject ob_base;
    PyObject *args; /* Keeps the batches and the options. */
    rt_copy_plan *plan;
    job work;
    bool is_running;
} plan_object;

/* For "gather", `to` is the one vector; for "scatter", `from` is. */
static bool make_plan(plan_object *self, const char *kind, const batch *from, const batch *to)
{
    rt_vector_opts opts = {sizeof opts, RT_VECTOR_ALLOW_PADDING, &self->work.run};
    rt_copy_plan **out = &self->plan;
    rt_error *err = &self->work.err;
    if (strcmp(kind, "gather") == 0 && to->count == 1)
        return succeeded(
            rt_copy_plan_gather(from->tensors, from->count, to->tensors[0], &opts, out, err), err);
    if (strcmp(kind, "scatter") == 0 && from->count == 1)
        return succeeded(
            rt_copy_plan_scatter(from->tensors[0], to->tensors, to->count, &opts, out, err), err);
    if (strcmp(kind, "copy") == 0 && from->count == to->count)
        return succeeded(
            rt_copy_plan_new(from->tensors, to->tensors, to->count, opts.run, out, err), err);
    PyErr_Format(PyExc_ValueError, "cannot %s %zu tensors to %zu", kind, from->count, to->count);
    return false;
}

static PyObject *plan_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    const char *kind;
    batch *from, *to;
    PyObject *options;
    if (!PyArg_ParseTuple(args, "sO!O!O!", &kind, &batch_type, &from, &batch_type, &to,
                          &PyDict_Type, &options))
        return NULL;
    SCOPED PyObject *object = PyType_GenericAlloc(type, 0);
    plan_object *self = (plan_object *)object;
    if (!self)
        return NULL;
    self->args = Py_NewRef(args);
    bool ok = job_init(&self->work, options) && make_plan(self, kind, from, to);
    return ok ? Py_NewRef(object) : NULL;
}

static PyObject *plan_run(PyObject *object, PyObject *Py_UNUSED(none))
{
    plan_object *self = (plan_object *)object;
    if (self->is_running)
        return PyErr_Format(PyExc_RuntimeError, "the plan is already running");
    self->is_running = true;
    job_begin(&self->work);
    bool ok = job_end(&self->work, rt_copy_plan_run(self->plan, &self->work.err));
    self->is_running = false;
    return ok ? Py_NewRef(Py_None) : NULL;
}

static void plan_free(PyObject *object)
{
    plan_object *self = (plan_object *)object;
    rt_copy_plan_free(self->plan);
    Py_XDECREF(self->args);
    PyObject_Free(object);
}

PyTypeObject plan_type = {
    TYPE_HEAD("retensor._core.Plan", plan_object),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = plan_new,
    .tp_dealloc = plan_free,
    .tp_methods = (PyMethodDef[]){{"run", plan_run, METH_NOARGS}, {NULL}},
};
