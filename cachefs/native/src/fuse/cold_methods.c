/* What Python calls for cold opens. _native.pyi has the signatures. */
#include "../methods.h"

#include "cold_opens.h"

METHOD(start_cold_opens) {
    PARSE("");
    int bell = cold_opens_start();
    return bell < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(bell);
}

METHOD(take_cold_opens) {
    PARSE("");
    struct cold_open opens[MAX_COLD_OPENS];
    size_t count = cold_opens_take(opens);
    PyObject *list = PyList_New(count);
    for (size_t i = 0; list && i < count; i++) {
        struct cold_open *o = &opens[i];
        set_item(&list, i, Py_BuildValue("KKIII", o->unique, o->node, o->pid, o->uid, o->gid));
    }
    return list;
}

METHOD(send_open_on) {
    uint64_t unique;
    PARSE("K", &unique);
    cold_open_send_on(unique);
    Py_RETURN_NONE;
}

METHOD(keep_open_log) {
    int keeps;
    PARSE("p", &keeps);
    open_log_keep(keeps);
    Py_RETURN_NONE;
}

METHOD(take_open_log) {
    PARSE("");
    uint64_t nodes[OPEN_LOG];
    size_t count = open_log_take(nodes);
    PyObject *list = PyList_New(count);
    for (size_t i = 0; list && i < count; i++)
        set_item(&list, i, PyLong_FromUnsignedLongLong(nodes[i]));
    return list;
}

PyMethodDef cold_methods[] = {
    ENTRY(start_cold_opens), ENTRY(take_cold_opens), ENTRY(send_open_on), ENTRY(keep_open_log),
    ENTRY(take_open_log), {0},
};
