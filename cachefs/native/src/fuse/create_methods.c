/* What Python calls for the creates of a bulk. _native.pyi has the signatures. */
#include "../methods.h"

#include "creates.h"

METHOD(start_creates) {
    PARSE("");
    int bell = creates_start();
    return bell < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(bell);
}

METHOD(allow_creates) {
    double seconds, ahead;
    uint16_t number;
    PARSE("dHd", &seconds, &number, &ahead);
    return PyLong_FromUnsignedLong(creates_allow(seconds, number, ahead));
}

static void append_creation(void *list, const struct creation *c) {
    if (PyErr_Occurred()) return;
    PyObject *item = Py_BuildValue("KKyIiiy#d", c->unique, c->folder, c->name, c->flags, c->error,
                                   c->fd, &c->attributes, (Py_ssize_t)sizeof c->attributes,
                                   c->seconds);
    if (item) PyList_Append(list, item);
    Py_XDECREF(item);
}

METHOD(take_creations) {
    PARSE("");
    PyObject *list = PyList_New(0);
    if (list) creates_take(append_creation, list);
    if (PyErr_Occurred()) Py_CLEAR(list);
    return list;
}

METHOD(answer_create) {
    uint64_t unique, shown_ino, fh;
    struct answer answer;
    const char *packed;
    Py_ssize_t size;
    int is_direct;
    PARSE("KKKy#ddKp", &unique, &answer.node, &shown_ino, &packed, &size, &answer.name_seconds,
          &answer.attr_seconds, &fh, &is_direct);
    if (size != sizeof answer.attributes) return PyErr_Format(PyExc_ValueError, "no attributes");
    memcpy(&answer.attributes, packed, size);
    answer.attributes.ino = shown_ino;
    creates_answer(unique, &answer, fh, is_direct);
    Py_RETURN_NONE;
}

METHOD(fail_create) {
    uint64_t unique;
    int error;
    PARSE("Ki", &unique, &error);
    creates_fail(unique, error);
    Py_RETURN_NONE;
}

PyMethodDef create_methods[] = {
    ENTRY(start_creates), ENTRY(allow_creates), ENTRY(take_creations), ENTRY(answer_create),
    ENTRY(fail_create), {0},
};
