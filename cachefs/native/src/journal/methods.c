/* What Python calls in the journal and the closer. _native.pyi has the signatures. */
#include "../methods.h"

#include <sys/syscall.h>

#include "closer.h"
#include "journal.h"
#include "pending.h"

#define CLOSE_ON_EXEC 1

METHOD(new_memory) {
    const char *name;
    PARSE("s", &name);
    long fd = syscall(SYS_memfd_create, name, CLOSE_ON_EXEC);
    return fd < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd);
}

METHOD(open_journal) {
    int fd;
    PARSE("i", &fd);
    errno = journal_open(fd);
    if (errno) return PyErr_SetFromErrno(PyExc_OSError);
    if (!pending_collect()) return PyErr_NoMemory();
    return Py_BuildValue("IN", journal_head->last_backing, PyBool_FromLong(journal_head->has_gaps));
}

METHOD(put_record) {
    unsigned kind;
    uint64_t key;
    Py_buffer data;
    PARSE("IKy*", &kind, &key, &data);
    journal_put(kind, key, data.buf, data.len);
    PyBuffer_Release(&data);
    Py_RETURN_NONE;
}

METHOD(get_record) {
    unsigned kind;
    uint64_t key;
    size_t size;
    PARSE("IK", &kind, &key);
    const char *data = journal_get(kind, key, &size);
    return data ? PyBytes_FromStringAndSize(data, size) : Py_NewRef(Py_None);
}

METHOD(drop_record) {
    unsigned kind;
    uint64_t key;
    PARSE("IK", &kind, &key);
    journal_drop(kind, key);
    Py_RETURN_NONE;
}

METHOD(record_keys) {
    unsigned kind;
    size_t count;
    PARSE("I", &kind);
    uint64_t *keys = journal_keys(kind, &count);
    if (!keys) return PyErr_NoMemory();
    PyObject *packed = PyBytes_FromStringAndSize((char *)keys, count * sizeof *keys);
    free(keys);
    return packed;
}

METHOD(inherited_references) {
    uint64_t node;
    PARSE("K", &node);
    return PyLong_FromUnsignedLongLong(journal_inherited(node));
}

METHOD(end_request) {
    uint64_t unique;
    PARSE("K", &unique);
    pending_end(unique);
    Py_RETURN_NONE;
}

METHOD(start_closer) {
    int report;
    PARSE("i", &report);
    pid_t pid = closer_start(report);
    return pid < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(pid);
}

PyMethodDef journal_methods[] = {
    ENTRY(new_memory), ENTRY(open_journal), ENTRY(put_record), ENTRY(get_record),
    ENTRY(drop_record), ENTRY(record_keys), ENTRY(inherited_references), ENTRY(end_request),
    ENTRY(start_closer), {0},
};
