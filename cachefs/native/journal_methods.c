/* The Python face of the journal, and of taking over from an earlier daemon. */
#include "methods.h"

#include <sys/syscall.h>

#include "grants.h"
#include "journal.h"
#include "locks.h"
#include "pending.h"
#include "relay.h"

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
    if ((errno = journal_open(fd))) return PyErr_SetFromErrno(PyExc_OSError);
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
    return free(keys), packed;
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

METHOD(replay) {
    uint64_t unique;
    PARSE("K", &unique);
    return relay_again(unique) ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

METHOD(adopt_handle) {
    uint64_t node, file, fh;
    PyObject *packed;
    int backing_id;
    PARSE("KKSKi", &node, &file, &packed, &fh, &backing_id);
    bool done = grant_adopt(node, file, PyBytes_AS_STRING(packed), fh, backing_id);
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

METHOD(close_backing) {
    int id;
    PARSE("i", &id);
    backing_close(id);
    Py_RETURN_NONE;
}

METHOD(share_lock) {
    uint64_t number, owner, fh;
    PARSE("KKK", &number, &owner, &fh);
    return PyBool_FromLong(locks_share(number, owner, fh));
}

METHOD(watch_closes) {
    uint64_t node;
    PARSE("K", &node);
    locks_watch(node);
    Py_RETURN_NONE;
}

PyMethodDef journal_methods[] = {
    ENTRY(new_memory), ENTRY(open_journal), ENTRY(put_record), ENTRY(get_record),
    ENTRY(drop_record), ENTRY(record_keys), ENTRY(inherited_references), ENTRY(end_request),
    ENTRY(replay), ENTRY(adopt_handle), ENTRY(close_backing), ENTRY(share_lock),
    ENTRY(watch_closes), {0},
};
