#include "tree.h"

/* The next node and the next leaf to use. */
typedef struct cursor {
    const tree_node *node;
    PyObject *const *leaf;
} cursor;

static PyObject *build_container(cursor *at, const tree_node *node);

static inline PyObject *build(cursor *at)
{
    const tree_node *node = at->node++;
    return node->kind == NODE_LEAF ? Py_NewRef(*at->leaf++) : build_container(at, node);
}

/* Takes over `sequence`: a new list or tuple, or NULL. */
static PyObject *fill_sequence(cursor *at, PyObject *sequence)
{
    if (!sequence)
        return NULL;
    PyObject **items = PySequence_Fast_ITEMS(sequence);
    for (Py_ssize_t i = 0, count = Py_SIZE(sequence); i < count; i++) {
        items[i] = build(at);
        if (!items[i]) {
            Py_DECREF(sequence);
            return NULL;
        }
    }
    return sequence;
}

static PyObject *build_dict(cursor *at, PyObject *keys)
{
    PyObject *dict = PyDict_New();
    for (Py_ssize_t i = 0; dict && i < PyTuple_GET_SIZE(keys); i++) {
        SCOPED PyObject *value = build(at);
        if (!value || PyDict_SetItem(dict, PyTuple_GET_ITEM(keys, i), value) < 0)
            Py_CLEAR(dict);
    }
    return dict;
}

static PyObject *build_container(cursor *at, const tree_node *node)
{
    if (node->kind == NODE_NONE)
        Py_RETURN_NONE;
    if (node->kind == NODE_DICT)
        return build_dict(at, node->data);
    if (node->kind == NODE_LIST)
        return fill_sequence(at, PyList_New(node->child_count));

    SCOPED PyObject *children = fill_sequence(at, PyTuple_New(node->child_count));
    if (!children || node->kind == NODE_TUPLE)
        return Py_XNewRef(children);
    if (node->kind == NODE_NAMED_TUPLE)
        return PyObject_CallMethod(node->data, "_make", "(O)", children);
    return PyObject_CallFunctionObjArgs(PyTuple_GET_ITEM(node->data, 0),
                                        PyTuple_GET_ITEM(node->data, 2), children, NULL);
}

static PyObject *structure_unflatten(PyObject *self, PyObject *iterable)
{
    const structure *shape = (structure *)self;
    SCOPED PyObject *leaves = PySequence_Tuple(iterable); /* A callback could change a list. */
    if (!leaves)
        return NULL;
    if (PyTuple_GET_SIZE(leaves) != shape->leaf_count)
        return PyErr_Format(PyExc_ValueError, "the structure has %zd leaves, but %zd were given",
                            shape->leaf_count, PyTuple_GET_SIZE(leaves));
    return build(&(cursor){shape->nodes, PySequence_Fast_ITEMS(leaves)});
}

static int structures_equal(const structure *a, const structure *b)
{
    int equal = a->node_count == b->node_count;
    for (Py_ssize_t i = 0; equal > 0 && i < a->node_count; i++) {
        const tree_node *x = &a->nodes[i], *y = &b->nodes[i];
        equal = x->kind == y->kind && x->child_count == y->child_count;
        if (equal && x->data)
            equal = PyObject_RichCompareBool(x->data, y->data, Py_EQ);
    }
    return equal;
}

static PyObject *structure_compare(PyObject *self, PyObject *other, int op)
{
    if ((op != Py_EQ && op != Py_NE) || !Py_IS_TYPE(other, &structure_type))
        Py_RETURN_NOTIMPLEMENTED;
    int equal = structures_equal((structure *)self, (structure *)other);
    return equal < 0 ? NULL : PyBool_FromLong(equal == (op == Py_EQ));
}

/* A registered class's context is left out, since it need not be hashable. */
static Py_hash_t structure_hash(PyObject *self)
{
    const structure *shape = (structure *)self;
    Py_uhash_t hash = 0;
    for (Py_ssize_t i = 0; i < shape->node_count; i++) {
        const tree_node *node = &shape->nodes[i];
        Py_hash_t part = node->kind == NODE_DICT ? PyObject_Hash(node->data) : node->child_count;
        if (part == -1)
            return -1;
        hash = (hash * 1000003 + node->kind) * 1000003 + (Py_uhash_t)part;
    }
    return (Py_hash_t)(hash >> 1); /* Never -1. */
}

static PyObject *structure_repr(PyObject *self)
{
    return PyUnicode_FromFormat("<Structure with %zd leaves>", ((structure *)self)->leaf_count);
}

static PyObject *structure_num_leaves(PyObject *self, void *Py_UNUSED(closure))
{
    return PyLong_FromSsize_t(((structure *)self)->leaf_count);
}

static int structure_traverse(PyObject *self, visitproc visit, void *arg)
{
    const structure *shape = (structure *)self;
    for (Py_ssize_t i = 0; i < shape->node_count; i++)
        Py_VISIT(shape->nodes[i].data);
    return 0;
}

static void structure_free(PyObject *self)
{
    structure *shape = (structure *)self;
    PyObject_GC_UnTrack(self);
    for (Py_ssize_t i = 0; i < shape->node_count; i++)
        Py_XDECREF(shape->nodes[i].data);
    PyMem_Free(shape->nodes);
    PyObject_GC_Del(self);
}

PyTypeObject structure_type = {
    TYPE_HEAD("retensor.tree.Structure", structure),
    .tp_doc = "A tree without its leaves. Structures compare and hash.",
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_dealloc = structure_free,
    .tp_traverse = structure_traverse,
    .tp_richcompare = structure_compare,
    .tp_hash = structure_hash,
    .tp_repr = structure_repr,
    .tp_methods =
        (PyMethodDef[]){
            {"unflatten", structure_unflatten, METH_O, "The tree with these leaves."},
            {NULL},
        },
    .tp_getset = (PyGetSetDef[]){{"num_leaves", structure_num_leaves}, {NULL}},
};
