/* What Python calls in the engine. _native.pyi has the signatures. */
#include "../methods.h"

#include "engine.h"

int parse_identity(PyObject *object, void *identity) {
    struct identity *who = identity;
    PyObject *groups;
    if (!object) free(who->groups); /* a later argument was wrong */
    *who = (struct identity){0};
    if (!object || object == Py_None) return 1;
    if (!PyArg_ParseTuple(object, "IIO!", &who->uid, &who->gid, &PyTuple_Type, &groups)) return 0;
    who->is_set = true;
    who->count = PyTuple_GET_SIZE(groups);
    who->groups = calloc(who->count + 1, sizeof(gid_t));
    if (!who->groups) PyErr_NoMemory();
    for (size_t i = 0; i < who->count && !PyErr_Occurred(); i++)
        who->groups[i] = PyLong_AsUnsignedLong(PyTuple_GET_ITEM(groups, i));
    if (!PyErr_Occurred()) return Py_CLEANUP_SUPPORTED;
    free(who->groups);
    who->groups = NULL;
    return 0;
}

METHOD(open_engine) {
    const char *bounds;
    Py_ssize_t size;
    double copy[MAX_BOUNDS];
    PARSE("y#", &bounds, &size);
    if ((size_t)size > sizeof copy) return PyErr_Format(PyExc_ValueError, "too many bounds");
    memcpy(copy, bounds, size);
    int bell = engine_open(copy, size / sizeof *copy);
    return bell < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(bell);
}

static void append(PyObject **list, PyObject *item) {
    if (!item || PyList_Append(*list, item)) Py_CLEAR(*list);
    Py_XDECREF(item);
}

static PyObject *completion_of(struct order *order) {
    bool reports = !order->error && order->kind->report;
    PyObject *result = reports ? order->kind->report(order) : Py_NewRef(Py_None);
    return Py_BuildValue("KiN", order->ticket, order->error, result);
}

METHOD(collect_orders) {
    PARSE("");
    PyObject *list = PyList_New(0);
    for (struct order *order = engine_collect(), *next; order; order = next) {
        next = order->next;
        if (list) append(&list, completion_of(order));
        engine_release(order);
    }
    return list;
}

METHOD(start_stranded_orders) {
    PARSE("");
    return PyBool_FromLong(engine_start_stranded());
}

METHOD(source_times) {
    int64_t oldest, answered;
    PARSE("");
    engine_source_times(&oldest, &answered);
    return Py_BuildValue("dd", oldest * 1e-9, answered * 1e-9);
}

METHOD(take_source_calls) {
    PARSE("");
    struct source_calls calls = engine_take_source_calls();
    return Py_BuildValue("y#d", calls.counts, (Py_ssize_t)sizeof calls.counts, calls.nanos * 1e-9);
}

METHOD(orders_disk_age) {
    PARSE("");
    return PyLong_FromUnsignedLong(engine_disk_age());
}

METHOD(give_up_orders_on_disk) {
    PARSE("");
    engine_give_up_on_disk();
    Py_RETURN_NONE;
}

/* The engine's lock is held, so this runs no Python. */
struct tickets { uint64_t each[MAX_ON_DISK]; size_t count; };
static void note_ticket(void *tickets, uint64_t ticket) {
    struct tickets *stuck = tickets;
    stuck->each[stuck->count++] = ticket;
}

METHOD(keep_orders_off_disk) {
    int off;
    struct tickets stuck = {0};
    PARSE("p", &off);
    engine_keep_off_disk(off, note_ticket, &stuck);
    PyObject *list = PyList_New(stuck.count);
    for (size_t i = 0; list && i < stuck.count; i++)
        set_item(&list, i, PyLong_FromUnsignedLongLong(stuck.each[i]));
    return list;
}

PyMethodDef engine_methods[] = {
    ENTRY(open_engine), ENTRY(collect_orders), ENTRY(source_times), ENTRY(take_source_calls),
    ENTRY(orders_disk_age), ENTRY(keep_orders_off_disk), ENTRY(give_up_orders_on_disk),
    ENTRY(start_stranded_orders), {0},
};
