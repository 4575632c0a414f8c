#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define METHOD(name) static PyObject *py_##name(PyObject *Py_UNUSED(self), PyObject *args)
#define PARSE(...) if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL
#define ENTRY(name) {#name, py_##name, METH_VARARGS, NULL}

extern PyMethodDef journal_methods[];
