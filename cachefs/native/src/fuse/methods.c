/* What Python calls in the fast path's threads. _native.pyi has the signatures. */
#include "../methods.h"

#include <fcntl.h>
#include <sys/ioctl.h>

#include "openers.h"
#include "probes.h"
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

METHOD(clone_device) {
    uint32_t device;
    PARSE("I", &device);
    int clone = open("/dev/fuse", O_RDWR | O_CLOEXEC);
    if (clone >= 0 && !ioctl(clone, FUSE_DEV_IOC_CLONE, &device)) return PyLong_FromLong(clone);
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, "/dev/fuse");
    if (clone >= 0) close(clone);
    return NULL;
}

METHOD(ring_at_request) {
    int event;
    PARSE("i", &event);
    relay_ring_at_request(event);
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

METHOD(attach_probes) {
    int root, bell;
    const char *above;
    PARSE("iyi", &root, &above, &bell);
    return probes_attach(root, above, bell) ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

METHOD(allow_probes) {
    int any, for_opens_in_doubt;
    PARSE("pp", &any, &for_opens_in_doubt);
    probes_allow(any, for_opens_in_doubt);
    Py_RETURN_NONE;
}

static void append_finding(void *list, struct finding finding) {
    const struct question *question = finding.question;
    if (PyErr_Occurred()) return;
    PyObject *item = Py_BuildValue("Kyy#dN", question->folder, finding.name, finding.attributes,
                                   (Py_ssize_t)sizeof *finding.attributes, question->asked,
                                   PyBool_FromLong(question->from_server));
    if (item) PyList_Append(list, item);
    Py_XDECREF(item);
}

METHOD(take_findings) {
    PARSE("");
    PyObject *list = PyList_New(0);
    if (list) probes_each_finding(append_finding, list);
    if (PyErr_Occurred()) Py_CLEAR(list);
    return list;
}

METHOD(resume_probes) {
    PARSE("");
    probes_resume();
    Py_RETURN_NONE;
}

METHOD(hand_over_probes) {
    double seconds;
    PARSE("d", &seconds);
    probes_hand_over(seconds);
    Py_RETURN_NONE;
}

METHOD(take_probe_times) {
    PARSE("");
    struct probe_times times = probes_take_times();
    PyObject *list = PyList_New(times.count);
    for (size_t i = 0; list && i < times.count; i++)
        set_item(&list, i, PyFloat_FromDouble(times.round_trips[i]));
    return Py_BuildValue("dN", times.busy_seconds, list);
}

PyMethodDef fuse_methods[] = {
    ENTRY(attach_probes), ENTRY(allow_probes), ENTRY(take_findings), ENTRY(resume_probes),
    ENTRY(hand_over_probes), ENTRY(take_probe_times), ENTRY(clone_device),
    ENTRY(start), ENTRY(stop), ENTRY(failure), ENTRY(send_barrier), ENTRY(replay), ENTRY(stall_age),
    ENTRY(keep_off_disk), ENTRY(keep_one_copy), ENTRY(note_openers), ENTRY(ring_at_request), {0},
};
