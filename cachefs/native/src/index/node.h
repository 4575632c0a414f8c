/* The inode table as this folder sees it. Other folders use nodes.h. */
#pragma once
#include "../methods.h"

#include "../common.h"

#include <math.h>

#define NEVER (-INFINITY)
#define STABLE 0 /* the first state in inodes/states.py */
enum { NO_PAGES, CURRENT_PAGES, STALE_PAGES }; /* as in inodes/node.py */
#define LONGEST_NAME 4095

/* What Python lets the threads do with a node, as in native/index.py. */
#define CURRENT 1 /* rely on its attributes and times. Any change to a file's takes this back */
#define NAMED 2   /* answer lookups of its name, and renew it */
#define LASTING 4 /* it is immutable, so it outlasts the TTL and every doubt */

/* There is one for each file that the kernel remembers, so every byte counts. It is Python's `Node`,
 * and only Python makes, names and ends it. The threads count lookups and renew the three times,
 * which are on Python's clock. `node_lock` guards all but `id`. */
struct node {
    PyObject_HEAD
    uint64_t id, number;   /* for the kernel; for programs, as `st_ino` */
    struct folder *parent; /* a reference; NULL while it has no name */
    /* Its attributes and then its name: within its record in the journal if `is_saved`, and else
     * in memory that it owns. */
    const char *facts;
    double checked, vouched, lent;
    int64_t lookups : 40;
    uint64_t name_size : 12, state : 4, pages : 2, offers : 3, is_saved : 1;
};

/* Nodes by id or by name, in the order of their arrival. It has a reference to each. */
struct node_set {
    PyObject_HEAD
    struct node **entries; /* NULL for one that has left */
    uint32_t *places;      /* by hash: an entry's number plus 1 */
    uint32_t count, used, room, mask;
    bool is_by_name;
    PyObject *links; /* a dict of the names that are not their node's first, or NULL */
};

struct folder {
    struct node node;
    struct node_set *children;
    double attrs_checked;
    double busy_until; /* while scans keep its folders fresh */
    /* A worker may ask the source about its names from `since` to `until`. */
    double since, until, cache_seconds;
    uint64_t device; /* as the kernel numbers it */
    bool checks_on_client; /* access(2) tells all that an open would */
};

struct key { uint64_t id; const char *name; size_t size; };

extern pthread_mutex_t node_lock;
#define NODES_LOCKED \
    __attribute__((cleanup(unlock))) pthread_mutex_t *held = \
        (pthread_mutex_lock(&node_lock), &node_lock)

extern PyTypeObject node_type, folder_type, node_set_type;

static inline const struct attributes *attributes_of(const struct node *node) {
    return (const struct attributes *)node->facts;
}

static inline const char *name_of(const struct node *node) {
    return node->facts + sizeof(struct attributes);
}

static inline struct folder *as_folder(struct node *node) {
    return node && (attributes_of(node)->mode & S_IFMT) == S_IFDIR ? (struct folder *)node : NULL;
}

/* These need `node_lock`, and leave references to the caller. */
struct node *set_find(const struct node_set *, struct key);
bool set_add(struct node_set *, struct node *); /* false: out of memory */
void set_remove(struct node_set *, struct node *);
void node_vouch(struct node *, double asked, double true_at);
bool node_renew(struct node *, const struct attributes *found, double asked, double true_at);

struct node_set *set_new(bool is_by_name);
void nodes_serve(struct node_set *table);
