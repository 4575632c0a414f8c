/* References to Python's bytes objects. */
#include <Python.h>
#include <stddef.h>

#include "bytes_refs.h"

static PyObject *owner(const void *content) {
    return content ? (PyObject *)((char *)content - offsetof(PyBytesObject, ob_sval)) : NULL;
}

void share(const void **place, const void *content) {
    Py_XINCREF(owner(content));
    Py_XDECREF(owner(*place));
    *place = content;
}
