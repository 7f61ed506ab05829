#include "tree.h"

enum {
    MAX_DEPTH = 1000
};

/* The containers that enclose a node, innermost first. */
typedef struct ancestry {
    PyObject *container;
    const struct ancestry *parent;
} ancestry;

typedef struct walk {
    structure *shape;
    PyObject *leaves;
    PyObject *classify;  /* Class to None (a leaf), True (a named tuple) or (split, join). */
    PyObject *is_leaf;   /* Or NULL. */
    PyObject *leaf_type; /* The last class found to be a leaf; the next leaf is usually alike. */
} walk;

static bool visit_container(walk *w, PyObject *node, const ancestry *parent);

static bool grow(structure *shape)
{
    Py_ssize_t capacity = 2 * shape->capacity + 32;
    tree_node *nodes = PyMem_Realloc(shape->nodes, (size_t)capacity * sizeof *nodes);
    if (!nodes) {
        PyErr_NoMemory();
        return false;
    }
    shape->nodes = nodes;
    shape->capacity = capacity;
    return true;
}

static inline bool add_node(structure *shape, node_kind kind, Py_ssize_t count, PyObject *data)
{
    if (shape->node_count == shape->capacity && !grow(shape))
        return false;
    shape->nodes[shape->node_count++] = (tree_node){kind, count, Py_XNewRef(data)};
    return true;
}

static inline bool add_leaf(walk *w, PyObject *leaf)
{
    return add_node(w->shape, NODE_LEAF, 0, NULL) && PyList_Append(w->leaves, leaf) == 0;
}

static int ask_is_leaf(const walk *w, PyObject *node)
{
    PyObject *answer = PyObject_CallOneArg(w->is_leaf, node);
    int truth = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return truth;
}

static inline bool visit(walk *w, PyObject *node, const ancestry *parent)
{
    if (!w->is_leaf && (PyObject *)Py_TYPE(node) == w->leaf_type)
        return add_leaf(w, node);

    Py_INCREF(node); /* A callback may take it out of its container. */
    int chosen = w->is_leaf ? ask_is_leaf(w, node) : 0;
    bool ok = chosen >= 0 && (chosen ? add_leaf(w, node) : visit_container(w, node, parent));
    Py_DECREF(node);
    return ok;
}

static bool changed_size(void)
{
    PyErr_SetString(PyExc_RuntimeError, "a container changed size while its tree was flattened");
    return false;
}

static bool visit_sequence(walk *w, node_kind kind, PyObject *data, PyObject *children,
                           const ancestry *here)
{
    Py_ssize_t count = Py_SIZE(children);
    if (!add_node(w->shape, kind, count, data))
        return false;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!visit(w, PySequence_Fast_GET_ITEM(children, i), here))
            return false;
        if (Py_SIZE(children) != count)
            return changed_size();
    }
    return true;
}

static bool visit_dict(walk *w, PyObject *dict, const ancestry *here)
{
    Py_ssize_t count = PyDict_GET_SIZE(dict), position = 0;
    PyObject *keys = PyTuple_New(count), *key, *value;
    bool ok = keys && add_node(w->shape, NODE_DICT, count, keys);
    for (Py_ssize_t i = 0; ok && i < count; i++) {
        if (PyDict_GET_SIZE(dict) == count && PyDict_Next(dict, &position, &key, &value)) {
            PyTuple_SET_ITEM(keys, i, Py_NewRef(key));
            ok = visit(w, value, here);
        } else {
            ok = changed_size();
        }
    }
    Py_XDECREF(keys);
    return ok;
}

static bool visit_custom(walk *w, PyObject *node, PyObject *handlers, const ancestry *here)
{
    PyObject *split, *join, *children, *context;
    if (!PyArg_ParseTuple(handlers, "OO", &split, &join))
        return false;
    SCOPED PyObject *parts = PyObject_CallOneArg(split, node);
    if (!parts)
        return false;
    if (!PyTuple_Check(parts) || !PyArg_ParseTuple(parts, "OO", &children, &context)) {
        PyErr_Format(PyExc_TypeError, "the flatten function of %s must return (children, context)",
                     Py_TYPE(node)->tp_name);
        return false;
    }
    SCOPED PyObject *items = PySequence_Tuple(children);
    SCOPED PyObject *data = items ? PyTuple_Pack(3, join, Py_TYPE(node), context) : NULL;
    return data && visit_sequence(w, NODE_CUSTOM, data, items, here);
}

static bool check_ancestry(PyObject *node, const ancestry *parent)
{
    int depth = 0;
    for (; parent; parent = parent->parent, depth++) {
        if (parent->container == node) {
            PyErr_Format(PyExc_ValueError, "the tree has a cycle: a %s contains itself",
                         Py_TYPE(node)->tp_name);
            return false;
        }
    }
    if (depth >= MAX_DEPTH)
        PyErr_Format(PyExc_RecursionError, "the tree is more than %d levels deep", MAX_DEPTH);
    return depth < MAX_DEPTH;
}

/* For any node that is not known to be a leaf yet. */
static bool visit_container(walk *w, PyObject *node, const ancestry *parent)
{
    if (node == Py_None)
        return add_node(w->shape, NODE_NONE, 0, NULL);
    if (!check_ancestry(node, parent))
        return false;
    const ancestry here = {node, parent};
    if (PyDict_CheckExact(node))
        return visit_dict(w, node, &here);
    if (PyList_CheckExact(node))
        return visit_sequence(w, NODE_LIST, NULL, node, &here);
    if (PyTuple_CheckExact(node))
        return visit_sequence(w, NODE_TUPLE, NULL, node, &here);

    PyObject *type = (PyObject *)Py_TYPE(node);
    SCOPED PyObject *handlers = PyObject_CallOneArg(w->classify, type);
    if (!handlers)
        return false;
    if (handlers == Py_None) {
        Py_XSETREF(w->leaf_type, Py_NewRef(type));
        return add_leaf(w, node);
    }
    if (handlers == Py_True && PyTuple_Check(node))
        return visit_sequence(w, NODE_NAMED_TUPLE, type, node, &here);
    return visit_custom(w, node, handlers, &here);
}

PyObject *py_flatten(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *tree, *classify, *is_leaf;
    if (!PyArg_ParseTuple(args, "OOO", &tree, &classify, &is_leaf))
        return NULL;
    SCOPED PyObject *leaves = PyList_New(0);
    SCOPED PyObject *shape = leaves ? PyType_GenericAlloc(&structure_type, 0) : NULL;
    if (!shape)
        return NULL;

    walk w = {(structure *)shape, leaves, classify, is_leaf == Py_None ? NULL : is_leaf, NULL};
    bool ok = visit(&w, tree, NULL);
    Py_XDECREF(w.leaf_type);
    w.shape->leaf_count = PyList_GET_SIZE(leaves);
    return ok ? PyTuple_Pack(2, leaves, shape) : NULL;
}
