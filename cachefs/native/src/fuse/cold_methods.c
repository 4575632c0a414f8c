/* What Python calls for cold opens. _native.pyi has the signatures. */
#include "../methods.h"

#include "cold_fetches.h"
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

METHOD(start_cold_fetches) {
    int root;
    PARSE("i", &root);
    int bell = cold_fetches_start(root);
    return bell < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(bell);
}

METHOD(add_fetch_id) {
    uint64_t file;
    PARSE("K", &file);
    return PyBool_FromLong(cold_fetches_add_id(file));
}

METHOD(allow_fetches) {
    long long bytes;
    PARSE("L", &bytes);
    cold_fetches_allow(bytes);
    Py_RETURN_NONE;
}

METHOD(take_cold_fetches) {
    int is_watching;
    PARSE("p", &is_watching);
    struct cold_fetch fetches[MAX_COLD_FETCHES];
    size_t count = cold_fetches_take(fetches, is_watching);
    PyObject *list = PyList_New(count);
    for (size_t i = 0; i < count; i++) {
        struct small_file *file = fetches[i].file;
        PyObject *body = wrap_small_file(file);
        PyObject *item = body ? Py_BuildValue("NKKyy#d", body, file->node, file->file, file->path,
                                              &file->version, (Py_ssize_t)sizeof file->version,
                                              fetches[i].began)
                              : NULL;
        if (list) set_item(&list, i, item);
        else Py_XDECREF(item);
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
    ENTRY(take_open_log), ENTRY(start_cold_fetches), ENTRY(add_fetch_id), ENTRY(allow_fetches),
    ENTRY(take_cold_fetches), {0},
};
