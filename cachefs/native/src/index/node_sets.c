/* Sets of nodes, which Python reads like dicts. A dict would need an object for each key, and the
 * threads could not read it. */
#include "node.h"

static struct key key_of(const struct node *node) {
    return (struct key){node->id, name_of(node), node->name_size};
}

static uint32_t home(const struct node_set *set, struct key key) {
    uint64_t hash = set->is_by_name ? 0xCBF29CE484222325ull : key.id ^ key.id >> 32;
    for (size_t i = 0; set->is_by_name && i < key.size; i++)
        hash = (hash ^ (uint8_t)key.name[i]) * 0x100000001B3ull;
    return spread(hash) & set->mask;
}

static bool has_key(const struct node_set *set, const struct node *node, struct key key) {
    if (!set->is_by_name) return node->id == key.id;
    return node->name_size == key.size && !memcmp(name_of(node), key.name, key.size);
}

/* The place of a key, or else the empty one where a search for it ends. */
static uint32_t *place_of(const struct node_set *set, struct key key) {
    for (uint32_t at = home(set, key);; at = (at + 1) & set->mask) {
        if (!set->places[at]) return &set->places[at];
        const struct node *node = set->entries[set->places[at] - 1];
        if (node && has_key(set, node, key)) return &set->places[at];
    }
}

struct node *set_find(const struct node_set *set, struct key key) {
    uint32_t number = set->count ? *place_of(set, key) : 0;
    return number ? set->entries[number - 1] : NULL;
}

/* Closes the gaps, and leaves room for a quarter as many again at least. */
static bool rebuild(struct node_set *set) {
    uint32_t size = 8;
    while (size / 8 * 5 < set->count + set->count / 4 + 1) size *= 2;
    struct node **entries = malloc(size / 8 * 5 * sizeof *entries);
    uint32_t *places = calloc(size, sizeof *places);
    if (!entries || !places) {
        free(entries);
        free(places);
        return false;
    }
    uint32_t count = 0;
    set->mask = size - 1;
    for (uint32_t i = 0; i < set->used; i++) {
        if (!set->entries[i]) continue;
        uint32_t at = home(set, key_of(set->entries[i]));
        while (places[at]) at = (at + 1) & set->mask;
        entries[count] = set->entries[i];
        count++;
        places[at] = count;
    }
    free(set->entries);
    free(set->places);
    set->entries = entries;
    set->places = places;
    set->used = count;
    set->room = size / 8 * 5;
    return true;
}

bool set_add(struct node_set *set, struct node *node) {
    if (set->used == set->room && !rebuild(set)) return false;
    uint32_t *place = place_of(set, key_of(node));
    set->entries[set->used] = node;
    set->used++;
    set->count++;
    *place = set->used;
    return true;
}

void set_remove(struct node_set *set, struct node *node) {
    set->entries[*place_of(set, key_of(node)) - 1] = NULL;
    set->count--;
    if (set->count < set->room / 16) rebuild(set); /* short of memory, it only stays large */
}

struct node_set *set_new(bool is_by_name) {
    struct node_set *set = (void *)node_set_type.tp_alloc(&node_set_type, 0);
    if (set) set->is_by_name = is_by_name;
    return set;
}

/* What Python calls. It alone changes a set, so it reads one without the lock. */

static PyObject *new_table(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *Py_UNUSED(kw)) {
    PARSE("");
    return (PyObject *)set_new(false);
}

static void dealloc(struct node_set *set) {
    for (uint32_t i = 0; i < set->used; i++) Py_XDECREF(set->entries[i]);
    Py_XDECREF(set->links);
    free(set->entries);
    free(set->places);
    Py_TYPE(set)->tp_free(set);
}

/* A borrowed reference. NULL with no error set means that there is none. */
static PyObject *find(struct node_set *set, PyObject *wanted) {
    struct key key = {0};
    if (set->is_by_name ? !PyBytes_Check(wanted) : !PyLong_Check(wanted)) return NULL;
    if (set->is_by_name) {
        key.name = PyBytes_AS_STRING(wanted);
        key.size = PyBytes_GET_SIZE(wanted);
    } else {
        key.id = PyLong_AsUnsignedLongLongMask(wanted);
    }
    pthread_mutex_lock(&node_lock); /* a name's size lies beside what the threads write */
    PyObject *found = (PyObject *)set_find(set, key);
    pthread_mutex_unlock(&node_lock);
    return found || !set->links ? found : PyDict_GetItemWithError(set->links, wanted);
}

static PyObject *get(struct node_set *set, PyObject *key) {
    PyObject *found = find(set, key);
    return PyErr_Occurred() ? NULL : Py_NewRef(found ? found : Py_None);
}

static PyObject *subscript(struct node_set *set, PyObject *key) {
    PyObject *found = find(set, key);
    if (!found && !PyErr_Occurred()) PyErr_SetObject(PyExc_KeyError, key);
    return Py_XNewRef(found);
}

static int contains(struct node_set *set, PyObject *key) {
    return find(set, key) ? 1 : PyErr_Occurred() ? -1 : 0;
}

static Py_ssize_t length(struct node_set *set) {
    return set->count + (set->links ? PyDict_GET_SIZE(set->links) : 0);
}

static PyObject *python_key(const struct node_set *set, const struct node *node) {
    if (!set->is_by_name) return PyLong_FromUnsignedLongLong(node->id);
    NODES_LOCKED;
    return PyBytes_FromStringAndSize(name_of(node), node->name_size);
}

static PyObject *listed(struct node_set *set, bool wants_keys) {
    PyObject *list = PyList_New(length(set));
    size_t count = 0;
    for (uint32_t i = 0; list && i < set->used; i++) {
        struct node *node = set->entries[i];
        if (node) set_item(&list, count++, wants_keys ? python_key(set, node) : Py_NewRef(node));
    }
    PyObject *name, *node;
    for (Py_ssize_t at = 0; list && set->links && PyDict_Next(set->links, &at, &name, &node);)
        set_item(&list, count++, Py_NewRef(wants_keys ? name : node));
    return list;
}

static PyObject *values(struct node_set *set, PyObject *Py_UNUSED(none)) {
    return listed(set, false);
}

static PyObject *items(struct node_set *set, PyObject *Py_UNUSED(none)) {
    return PyObject_CallFunction((PyObject *)&PyZip_Type, "NN", listed(set, true),
                                 listed(set, false));
}

static PyObject *iterate(struct node_set *set) {
    PyObject *keys = listed(set, true);
    PyObject *iterator = keys ? PyObject_GetIter(keys) : NULL;
    Py_XDECREF(keys);
    return iterator;
}

static PyObject *add(struct node_set *table, PyObject *args) {
    struct node *node;
    PARSE("O!", &node_type, &node);
    pthread_mutex_lock(&node_lock);
    bool is_taken = table->is_by_name || set_find(table, key_of(node));
    bool is_added = !is_taken && set_add(table, node);
    pthread_mutex_unlock(&node_lock);
    if (is_taken) return PyErr_Format(PyExc_ValueError, "the id is taken");
    if (!is_added) return PyErr_NoMemory();
    Py_INCREF(node);
    Py_RETURN_NONE;
}

static PyObject *discard(struct node_set *table, PyObject *args) {
    struct node *node;
    PARSE("O!", &node_type, &node);
    pthread_mutex_lock(&node_lock);
    bool is_member = !table->is_by_name && set_find(table, key_of(node)) == node;
    if (is_member) set_remove(table, node);
    pthread_mutex_unlock(&node_lock);
    if (is_member) Py_DECREF(node);
    Py_RETURN_NONE;
}

static void replace_links(struct node_set *set, PyObject *links) {
    PyObject *old = set->links;
    pthread_mutex_lock(&node_lock);
    set->links = links;
    pthread_mutex_unlock(&node_lock);
    Py_XDECREF(old);
}

static PyObject *add_link(struct node_set *set, PyObject *args) {
    PyObject *name, *node;
    PARSE("SO!", &name, &node_type, &node);
    if (!set->links) replace_links(set, PyDict_New());
    if (!set->links || PyDict_SetItem(set->links, name, node)) return NULL;
    Py_RETURN_NONE;
}

static PyObject *remove_link(struct node_set *set, PyObject *name) {
    if (!set->links) return PyErr_Format(PyExc_KeyError, "%R", name);
    if (PyDict_DelItem(set->links, name)) return NULL;
    if (!PyDict_GET_SIZE(set->links)) replace_links(set, NULL);
    Py_RETURN_NONE;
}

PyTypeObject node_set_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "_native.NodeSet",
    .tp_basicsize = sizeof(struct node_set),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = new_table,
    .tp_dealloc = (destructor)dealloc,
    .tp_iter = (getiterfunc)iterate,
    .tp_as_sequence = &(PySequenceMethods){.sq_contains = (objobjproc)contains},
    .tp_as_mapping = &(PyMappingMethods){(lenfunc)length, (binaryfunc)subscript, NULL},
    .tp_methods = (PyMethodDef[]){
        {"get", (PyCFunction)get, METH_O, NULL},
        {"values", (PyCFunction)values, METH_NOARGS, NULL},
        {"items", (PyCFunction)items, METH_NOARGS, NULL},
        {"add", (PyCFunction)add, METH_VARARGS, NULL},
        {"discard", (PyCFunction)discard, METH_VARARGS, NULL},
        {"add_link", (PyCFunction)add_link, METH_VARARGS, NULL},
        {"remove_link", (PyCFunction)remove_link, METH_O, NULL},
        {0},
    },
};
