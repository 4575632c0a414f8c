/* What Python calls in the fast path's threads. _native.pyi has the signatures. */
#include "../methods.h"

#include "openers.h"
#include "reads.h"
#include "relay.h"
#include "stalls.h"

METHOD(start) {
    int device, pyfuse3, extras, ended, processors;
    PARSE("iiiii", &device, &pyfuse3, &extras, &ended, &processors);
    errno = relay_start(device, pyfuse3, extras, ended, processors);
    if (errno) return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

METHOD(stop) {
    PARSE("");
    relay_stop();
    Py_RETURN_NONE;
}

METHOD(failure) {
    PARSE("");
    return PyLong_FromLong(relay_failure());
}

METHOD(send_barrier) {
    uint64_t token;
    bool sent;
    PARSE("K", &token);
    Py_BEGIN_ALLOW_THREADS
    sent = relay_barrier(token);
    Py_END_ALLOW_THREADS
    return sent ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

METHOD(replay) {
    uint64_t unique;
    PARSE("K", &unique);
    return relay_again(unique) ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

METHOD(stall_age) {
    PARSE("");
    return PyLong_FromUnsignedLong(stalls_age());
}

METHOD(keep_off_disk) {
    int off;
    PARSE("p", &off);
    if (off) stalls_suspend(relay);
    else stalls_resume();
    Py_RETURN_NONE;
}

METHOD(keep_one_copy) {
    PARSE("");
    reads_keep_one_copy();
    Py_RETURN_NONE;
}

METHOD(note_openers) {
    int table;
    PARSE("i", &table);
    errno = openers_attach(table);
    if (errno) return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

PyMethodDef fuse_methods[] = {
    ENTRY(start), ENTRY(stop), ENTRY(failure), ENTRY(send_barrier), ENTRY(replay), ENTRY(stall_age),
    ENTRY(keep_off_disk), ENTRY(keep_one_copy), ENTRY(note_openers), {0},
};
