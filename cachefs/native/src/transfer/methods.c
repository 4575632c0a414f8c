/* What Python calls in the transfers. _native.pyi has the signatures. */
#include "../methods.h"

#include <fcntl.h>

#include "../engine/paths.h"
#include "batch.h"
#include "writes.h"

/* Owns a write's bytes for as long as a view of them lives. The interpreter's lock guards it. */
struct owner { PyObject_HEAD struct payload payload; };

static int owner_lend(PyObject *self, Py_buffer *view, int flags) {
    struct payload *payload = &((struct owner *)self)->payload;
    return PyBuffer_FillInfo(view, self, payload->data, payload->size, true, flags);
}

static void owner_free(PyObject *self) {
    free(((struct owner *)self)->payload.data);
    PyObject_Free(self);
}

PyTypeObject payload_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "_native.Payload",
    .tp_basicsize = sizeof(struct owner),
    .tp_dealloc = owner_free,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = owner_lend},
    .tp_flags = Py_TPFLAGS_DEFAULT,
};

static PyObject *view_of(struct payload payload) {
    struct owner *owner = PyObject_New(struct owner, &payload_type);
    if (!owner) {
        free(payload.data);
        return NULL;
    }
    owner->payload = payload;
    PyObject *view = PyMemoryView_FromObject((PyObject *)owner);
    Py_DECREF(owner);
    return view;
}

METHOD(take_payload) {
    const char *token;
    Py_ssize_t size;
    struct payload payload;
    PARSE("y#", &token, &size);
    if (size != sizeof payload) return PyErr_Format(PyExc_ValueError, "not a relayed write");
    memcpy(&payload, token, size);
    return Py_BuildValue("NINK", view_of(payload), payload.flags,
                         PyBool_FromLong(payload.from_mapping), payload.unique);
}

METHOD(list_folder) {
    int folder, count;
    uint64_t device;
    uint16_t number;
    const char *rest;
    Py_ssize_t rest_size;
    PARSE("iKHy#", &folder, &device, &number, &rest, &rest_size);
    if (rest_size > LIST_BYTES) return PyErr_Format(PyExc_ValueError, "not the rest of a page");
    struct page *page = malloc(sizeof *page);
    if (!page) return PyErr_NoMemory();
    memcpy(page->raw, rest, rest_size);
    page->start = 0;
    page->end = rest_size;
    Py_BEGIN_ALLOW_THREADS
    count = batch_list(folder, device, number, page);
    Py_END_ALLOW_THREADS
    PyObject *list = count < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        struct listed *entry = &page->entries[i];
        Py_ssize_t size = sizeof entry->attributes;
        set_item(&list, i, Py_BuildValue("yy#", entry->name, &entry->attributes, size));
    }
    PyObject *result = NULL;
    if (list)
        result = Py_BuildValue("NOy#", list, page->is_plain ? Py_True : Py_False,
                               page->raw + page->start, (Py_ssize_t)(page->end - page->start));
    free(page);
    return result;
}

/* The tuple keeps the names alive while the interpreter's lock is given up. */
METHOD(examine_names) {
    int folder, from_server;
    uint64_t device;
    uint16_t number;
    PyObject *names;
    PARSE("iO!KHp", &folder, &PyTuple_Type, &names, &device, &number, &from_server);
    Py_ssize_t count = PyTuple_GET_SIZE(names);
    for (Py_ssize_t i = 0; i < count; i++)
        if (!PyBytes_AsString(PyTuple_GET_ITEM(names, i))) return NULL;
    struct { struct attributes attributes; int error; } *found = calloc(count + 1, sizeof *found);
    if (!found) return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < count; i++)
        found[i].error = examine(folder, PyBytes_AS_STRING(PyTuple_GET_ITEM(names, i)),
                                 from_server ? AT_STATX_FORCE_SYNC : 0, device, number,
                                 &found[i].attributes);
    Py_END_ALLOW_THREADS
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++)
        set_item(&list, i, found[i].error ? PyLong_FromLong(found[i].error)
                                          : PyBytes_FromStringAndSize((char *)&found[i].attributes,
                                                                      sizeof(struct attributes)));
    free(found);
    return list;
}

PyMethodDef transfer_methods[] = {
    ENTRY(take_payload), ENTRY(list_folder), ENTRY(examine_names), {0},
};
