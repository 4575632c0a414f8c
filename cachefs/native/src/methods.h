/* What the files that Python calls have in common. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define METHOD(name) static PyObject *py_##name(PyObject *Py_UNUSED(self), PyObject *args)
#define PARSE(...) if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL
#define ENTRY(name) {#name, py_##name, METH_VARARGS, NULL}

/* Sets a list's item, or drops the list if the item could not be made. */
static inline void set_item(PyObject **list, size_t index, PyObject *item) {
    if (item) PyList_SetItem(*list, index, item);
    else Py_CLEAR(*list);
}

/* For "O&": from a `Who` to the `struct identity` of engine/engine.h. */
int parse_identity(PyObject *, void *identity);

/* A `Body` of native/small_files.py. It takes the caller's reference. */
struct small_file;
PyObject *wrap_small_file(struct small_file *);

int add_node_types(PyObject *module); /* 0 on success */

extern PyMethodDef journal_methods[], index_methods[], transfer_methods[], fuse_methods[];
extern PyMethodDef engine_methods[], fetch_methods[];
extern PyMethodDef write_methods[];
extern PyMethodDef small_methods[], cold_methods[], create_methods[];
extern PyTypeObject payload_type;
