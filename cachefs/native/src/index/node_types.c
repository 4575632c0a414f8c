/* A node as Python sees it. inodes/node.py builds on these two types. */
#include "node.h"

#include "../journal/journal.h"

#define ATTRIBUTES ((Py_ssize_t)sizeof(struct attributes))

/* What comes before the facts in a node's record: NODE_HEAD in recovery/checkpoint.py. */
struct __attribute__((packed)) record_head { uint64_t folder; uint8_t state, has_stale_pages; };

/* Nothing that could run Python, such as dropping a reference, is done under `node_lock`. */

static void point_to(struct node *node, const char *facts, bool is_saved) {
    if (!node->is_saved) free((char *)node->facts);
    node->facts = facts;
    node->is_saved = is_saved;
}

/* Its record stays as it is until Python saves the node. */
static bool set_facts(struct node *node, const void *attributes, const char *name, size_t size) {
    char *facts = malloc(ATTRIBUTES + size);
    if (!facts) return false;
    memcpy(facts, attributes, ATTRIBUTES);
    memcpy(facts + ATTRIBUTES, name, size);
    point_to(node, facts, false);
    node->name_size = size;
    return true;
}

/* A file's attributes, state and times change in several steps, of which the threads must see none.
 * A folder's attributes have a time of their own. */
static void begin_change(struct node *node) {
    if (!as_folder(node)) node->offers &= ~CURRENT;
}

static bool are_attributes(PyObject *packed, bool of_folder) {
    bool fits = PyBytes_Check(packed) && PyBytes_GET_SIZE(packed) == ATTRIBUTES &&
                S_ISDIR(((struct attributes *)PyBytes_AS_STRING(packed))->mode) == of_folder;
    if (!fits) PyErr_SetString(PyExc_ValueError, "not the attributes of such a node");
    return fits;
}

static PyObject *new_node(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(options)) {
    uint64_t id;
    PyObject *packed;
    PARSE("KO", &id, &packed);
    bool is_folder = PyType_IsSubtype(type, &folder_type);
    struct node *node = are_attributes(packed, is_folder) ? (void *)type->tp_alloc(type, 0) : NULL;
    if (!node) return NULL;
    /* The table breaks its own cycles, and the collector would walk millions of these. */
    if (PyType_IS_GC(type)) PyObject_GC_UnTrack(node);
    node->id = node->number = id;
    node->checked = node->vouched = node->lent = NEVER;
    struct folder *folder = (struct folder *)node;
    if (is_folder) {
        folder->attrs_checked = folder->busy_until = folder->until = NEVER;
        folder->children = set_new(true);
    }
    if (set_facts(node, PyBytes_AS_STRING(packed), "", 0) && (!is_folder || folder->children))
        return (PyObject *)node;
    Py_DECREF(node);
    return PyErr_NoMemory();
}

static void end_node(struct node *node) {
    point_to(node, NULL, false);
    Py_TYPE(node)->tp_free(node);
}

static void end_folder(struct folder *folder) {
    Py_XDECREF(folder->children);
    end_node(&folder->node);
}

#define GETTER(type, field, value) \
    static PyObject *get_##field(struct type *type, void *Py_UNUSED(closure)) { \
        NODES_LOCKED; \
        return value; \
    }
GETTER(node, id, PyLong_FromUnsignedLongLong(node->id))
GETTER(node, parent, Py_NewRef(node->parent ? (PyObject *)node->parent : Py_None))
GETTER(node, name, PyBytes_FromStringAndSize(name_of(node), node->name_size))
GETTER(node, packed, PyBytes_FromStringAndSize(node->facts, ATTRIBUTES))
GETTER(node, checked, PyFloat_FromDouble(node->checked))
GETTER(node, vouched, PyFloat_FromDouble(node->vouched))
GETTER(node, lent, PyFloat_FromDouble(node->lent))
GETTER(node, lookups, PyLong_FromLongLong(node->lookups))
GETTER(node, _state, PyLong_FromLong(node->state))
GETTER(node, _pages, PyLong_FromLong(node->pages))
GETTER(folder, children, Py_NewRef(folder->children))
GETTER(folder, attrs_checked, PyFloat_FromDouble(folder->attrs_checked))
GETTER(folder, busy_until, PyFloat_FromDouble(folder->busy_until))

#define OF(type, name) static PyObject *name(struct type *type, PyObject *args)

OF(node, _set_packed) {
    if (!are_attributes(args, PyObject_TypeCheck(node, &folder_type))) return NULL;
    pthread_mutex_lock(&node_lock);
    begin_change(node);
    bool is_set = set_facts(node, PyBytes_AS_STRING(args), name_of(node), node->name_size);
    pthread_mutex_unlock(&node_lock);
    return is_set ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

OF(node, _set_state) {
    unsigned char state;
    PARSE("b", &state);
    NODES_LOCKED;
    begin_change(node);
    node->state = state;
    Py_RETURN_NONE;
}

OF(node, _set_pages) {
    unsigned char pages;
    PARSE("b", &pages);
    NODES_LOCKED;
    node->pages = pages;
    Py_RETURN_NONE;
}

OF(node, show_number) {
    uint64_t number;
    PARSE("K", &number);
    NODES_LOCKED;
    node->number = number;
    Py_RETURN_NONE;
}

OF(node, note_checked) {
    double asked;
    PARSE("d", &asked);
    NODES_LOCKED;
    begin_change(node);
    node->checked = asked;
    Py_RETURN_NONE;
}

OF(node, vouch) {
    double asked, true_at;
    PARSE("dd", &asked, &true_at);
    NODES_LOCKED;
    begin_change(node);
    node_vouch(node, asked, true_at);
    Py_RETURN_NONE;
}

OF(node, set_times) {
    double checked, vouched;
    PARSE("dd", &checked, &vouched);
    NODES_LOCKED;
    begin_change(node);
    node->checked = checked;
    node->vouched = vouched;
    Py_RETURN_NONE;
}

OF(node, lend_until) {
    double time;
    PARSE("d", &time);
    NODES_LOCKED;
    if (time > node->lent) node->lent = time;
    Py_RETURN_NONE;
}

OF(node, count) {
    long long change;
    PARSE("L", &change);
    NODES_LOCKED;
    node->lookups += change;
    return PyLong_FromLongLong(node->lookups);
}

OF(node, offer) {
    unsigned char given, taken;
    PARSE("bb", &given, &taken);
    NODES_LOCKED;
    node->offers = (node->offers & ~taken) | given;
    Py_RETURN_NONE;
}

OF(node, attach) {
    struct folder *folder;
    struct key key = {0};
    PARSE("O!y#", &folder_type, &folder, &key.name, &key.size);
    pthread_mutex_lock(&node_lock);
    bool fits = !node->parent && key.size <= LONGEST_NAME && !set_find(folder->children, key);
    bool is_named = fits && set_facts(node, node->facts, key.name, key.size) &&
                    set_add(folder->children, node);
    if (is_named) node->parent = folder;
    pthread_mutex_unlock(&node_lock);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the node cannot take this name");
    if (!is_named) return PyErr_NoMemory();
    Py_INCREF(node);
    Py_INCREF(folder);
    Py_RETURN_NONE;
}

OF(node, detach) {
    PARSE("");
    struct folder *folder = node->parent;
    if (!folder) Py_RETURN_NONE;
    pthread_mutex_lock(&node_lock);
    set_remove(folder->children, node);
    node->parent = NULL;
    node->name_size = 0;
    node->offers &= ~NAMED;
    pthread_mutex_unlock(&node_lock);
    Py_DECREF(folder);
    Py_DECREF(node);
    Py_RETURN_NONE;
}

static bool put_record(struct node *node, bool has_stale_pages, struct key last_seen) {
    struct key tail = node->parent ? (struct key){0, name_of(node), node->name_size} : last_seen;
    struct record_head head = {node->parent ? node->parent->node.id : 0, node->state,
                               has_stale_pages};
    size_t size = sizeof head + ATTRIBUTES + tail.size;
    char *record = malloc(size);
    if (!record) return false;
    memcpy(record, &head, sizeof head);
    memcpy(record + sizeof head, node->facts, ATTRIBUTES);
    memcpy(record + sizeof head + ATTRIBUTES, tail.name, tail.size);
    if (journal_put(NODE, node->id, record, size))
        point_to(node, (const char *)journal_get(NODE, node->id, &size) + sizeof head, true);
    free(record);
    return true;
}

OF(node, save) {
    int has_stale_pages;
    struct key last_seen = {0};
    PARSE("py#", &has_stale_pages, &last_seen.name, &last_seen.size);
    pthread_mutex_lock(&node_lock);
    bool is_done = !journal_head || put_record(node, has_stale_pages, last_seen);
    pthread_mutex_unlock(&node_lock);
    return is_done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

OF(node, unsave) {
    PARSE("");
    pthread_mutex_lock(&node_lock);
    bool is_free = !node->is_saved || set_facts(node, node->facts, name_of(node), node->name_size);
    if (is_free) journal_drop(NODE, node->id);
    pthread_mutex_unlock(&node_lock);
    return is_free ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

OF(folder, note_attrs_checked) {
    double asked;
    PARSE("d", &asked);
    NODES_LOCKED;
    folder->attrs_checked = asked;
    Py_RETURN_NONE;
}

OF(folder, note_busy_until) {
    double time;
    PARSE("d", &time);
    NODES_LOCKED;
    folder->busy_until = time;
    Py_RETURN_NONE;
}

OF(folder, allow_probes) {
    double since, until, cache_seconds;
    uint64_t device;
    int checks_on_client;
    PARSE("ddKdp", &since, &until, &device, &cache_seconds, &checks_on_client);
    NODES_LOCKED;
    folder->since = since;
    folder->until = until;
    folder->device = device;
    folder->cache_seconds = cache_seconds;
    folder->checks_on_client = checks_on_client;
    Py_RETURN_NONE;
}

OF(folder, end_probes_by) {
    double time;
    PARSE("d", &time);
    NODES_LOCKED;
    if (time < folder->until) folder->until = time;
    Py_RETURN_NONE;
}

OF(folder, renew) {
    PyObject *page;
    double asked, true_at;
    PARSE("O!dd", &PyList_Type, &page, &asked, &true_at);
    PyObject *others = PyList_New(0);
    for (Py_ssize_t i = 0; others && i < PyList_GET_SIZE(page); i++) {
        PyObject *entry = PyList_GET_ITEM(page, i);
        struct key key = {0};
        const char *packed;
        Py_ssize_t size;
        if (!PyArg_ParseTuple(entry, "y#y#", &key.name, &key.size, &packed, &size)) {
            Py_CLEAR(others);
            break;
        }
        pthread_mutex_lock(&node_lock);
        struct node *node = size == ATTRIBUTES ? set_find(folder->children, key) : NULL;
        bool is_renewed = node && node_renew(node, (const void *)packed, asked, true_at);
        pthread_mutex_unlock(&node_lock);
        if (!is_renewed && PyList_Append(others, entry)) Py_CLEAR(others);
    }
    return others;
}

#define FIELD(name) {#name, (getter)get_##name, NULL, NULL, NULL}
#define CALL(name) {#name, (PyCFunction)name, METH_VARARGS, NULL}

PyTypeObject node_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "_native.Inode",
    .tp_basicsize = sizeof(struct node),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = new_node,
    .tp_dealloc = (destructor)end_node,
    .tp_getset = (PyGetSetDef[]){FIELD(id), FIELD(parent), FIELD(name), FIELD(packed),
                                 FIELD(checked), FIELD(vouched), FIELD(lent), FIELD(lookups),
                                 FIELD(_state), FIELD(_pages), {0}},
    .tp_methods = (PyMethodDef[]){{"_set_packed", (PyCFunction)_set_packed, METH_O, NULL},
                                  CALL(_set_state), CALL(_set_pages), CALL(show_number),
                                  CALL(note_checked), CALL(vouch), CALL(set_times),
                                  CALL(lend_until), CALL(count), CALL(offer), CALL(attach),
                                  CALL(detach), CALL(save), CALL(unsave), {0}},
};

PyTypeObject folder_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "_native.Folder",
    .tp_basicsize = sizeof(struct folder),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_base = &node_type,
    .tp_dealloc = (destructor)end_folder,
    .tp_getset = (PyGetSetDef[]){FIELD(children), FIELD(attrs_checked), FIELD(busy_until), {0}},
    .tp_methods = (PyMethodDef[]){CALL(note_attrs_checked), CALL(note_busy_until),
                                  CALL(allow_probes), CALL(end_probes_by), CALL(renew), {0}},
};

int add_node_types(PyObject *module) {
    return PyModule_AddType(module, &node_type) || PyModule_AddType(module, &folder_type) ||
           PyModule_AddType(module, &node_set_type);
}
