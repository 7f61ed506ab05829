/* Trees of Python objects. These do not go through rt_tree, since building one would cost several
 * times the whole walk, and could not hold Python's keys and classes. */
#ifndef RETENSOR_PYTHON_TREE_H
#define RETENSOR_PYTHON_TREE_H

#include "extension.h"

typedef enum node_kind {
    NODE_LEAF,
    NODE_NONE,
    NODE_LIST,
    NODE_TUPLE,
    NODE_NAMED_TUPLE, /* `data` is the class. */
    NODE_DICT,        /* `data` is a tuple of the keys. */
    NODE_CUSTOM       /* `data` is (join, class, context). */
} node_kind;

typedef struct tree_node {
    node_kind kind;
    Py_ssize_t child_count;
    PyObject *data; /* One reference, or NULL. */
} tree_node;

/* A tree without its leaves. Each node comes before its children. */
typedef struct structure {
    PyObject ob_base;
    tree_node *nodes;
    Py_ssize_t node_count, capacity, leaf_count;
} structure;

#endif
