/* The threads' use of the inode table. The rules of freshness are those of inodes/expiry.py. */
#include "node.h"

#include <stdatomic.h>

#include "../journal/journal.h"
#include "access.h"
#include "delegations.h"
#include "nodes.h"

#define ROOT 1
#define OWN_PREFIX ".cachefs-" /* of names that Python hides or makes up */

/* It guards the nodes, their sets, and all below that is not atomic. */
pthread_mutex_t node_lock = PTHREAD_MUTEX_INITIALIZER;
static struct node_set *table;
static struct terms terms;
/* Lookups by folder. A collision only costs a count, and these are hints. */
static struct folder_use busy[MAX_BUSY_FOLDERS];
static bool is_any_busy;
static _Atomic uint64_t relayed[MAX_PIDS / 64]; /* a bit for each thread */

void nodes_serve(struct node_set *nodes) {
    struct node_set *old = table;
    Py_INCREF(nodes);
    pthread_mutex_lock(&node_lock);
    table = nodes;
    pthread_mutex_unlock(&node_lock);
    Py_XDECREF(old);
}

void nodes_set_terms(struct terms new_terms) {
    NODES_LOCKED;
    terms = new_terms;
}

static double now(void) { return nanos_on(CLOCK_MONOTONIC) * 1e-9 + terms.clock_offset; }

double nodes_now(void) {
    NODES_LOCKED;
    return now();
}

static struct node *by_id(uint64_t id) { return table ? set_find(table, (struct key){id, 0, 0}) : NULL; }

static struct node *by_name(const struct folder *folder, const char *name) {
    return folder ? set_find(folder->children, (struct key){0, name, strlen(name)}) : NULL;
}

static bool is_offered(const struct node *node, unsigned offers) {
    return (node->offers & offers) == offers && node->state == STABLE && node->checked > NEVER;
}

static double seconds_left(double checked, double time) {
    double left = checked > terms.doubted_before ? terms.ttl - (time - checked) : 0;
    return left > 0 ? left : 0;
}

static bool holds(const struct node *node, double time) {
    return node->offers & LASTING || seconds_left(node->checked, time) > 0;
}

static bool vouches(double true_at, double time) {
    return true_at > terms.doubted_before && true_at > time - terms.vouch_seconds;
}

static bool is_vouched(const struct node *node, double time) {
    return node->offers & LASTING ? node->vouched > NEVER : vouches(node->vouched, time);
}

/* After a node was expired, no answer from the client's cache counts, however late. */
void node_vouch(struct node *node, double asked, double true_at) {
    if (true_at > node->vouched && (node->vouched > NEVER || true_at == asked))
        node->vouched = true_at;
}

/* Returns false if Python must look at what was found. */
bool node_renew(struct node *node, const struct attributes *found, double asked, double true_at) {
    struct folder *folder = as_folder(node);
    if (!is_offered(node, CURRENT | NAMED) || (folder && folder->attrs_checked == NEVER))
        return false;
    if (memcmp(node->facts, found, offsetof(struct attributes, blocks))) return false;
    if (asked > node->checked) node->checked = asked;
    if (folder && asked > folder->attrs_checked) folder->attrs_checked = asked;
    node_vouch(node, asked, true_at);
    return true;
}

static void describe(struct node *node, double time, struct answer *answer) {
    struct folder *folder = as_folder(node);
    answer->node = node->id;
    answer->attributes = *attributes_of(node);
    answer->attributes.ino = node->number;
    answer->name_seconds = seconds_left(node->checked, time);
    answer->attr_seconds = seconds_left(folder ? folder->attrs_checked : node->checked, time);
    if (node->offers & LASTING) {
        answer->name_seconds = folder ? terms.ttl : INFINITY;
        if (!folder || folder->attrs_checked > NEVER) answer->attr_seconds = INFINITY;
    }
    /* Only Python finds the size of a link that it rewrites. */
    if (S_ISLNK(answer->attributes.mode)) answer->attr_seconds = 0;
    /* The kernel's names are common to all users. */
    if (access_is_checked()) answer->name_seconds = 0;
}

static struct folder_use *use_of(uint64_t folder) {
    struct folder_use *use = &busy[spread(folder) % MAX_BUSY_FOLDERS];
    if (use->folder != folder) *use = (struct folder_use){.folder = folder};
    is_any_busy = true;
    return use;
}

static enum verdict lend(struct node *node, double time, struct answer *answer) {
    describe(node, time, answer);
    if (answer->name_seconds && time + answer->name_seconds > node->lent)
        node->lent = time + answer->name_seconds;
    node->lookups++;
    journal_count(node->id, 1);
    if (!access_is_checked() || !as_folder(node)) use_of(node->parent->node.id)->hits++;
    return ANSWERED;
}

/* Returns its length, or `size` if it has no path that fits. */
static size_t write_path(const struct node *node, char *path, size_t size) {
    size_t end = 0;
    const struct node *top = node;
    for (; top->parent && end < size; top = &top->parent->node) end += top->name_size + (end > 0);
    if (top->id != ROOT || end >= size) return size;
    path[end] = 0;
    for (size_t at = end; node->parent; node = &node->parent->node) {
        at -= node->name_size;
        memcpy(path + at, name_of(node), node->name_size);
        if (at) path[--at] = '/';
    }
    return end;
}

static enum verdict put_question(struct folder *folder, struct node *node, struct key name,
                                 double time, struct question *question, question_text text) {
    if (!node && folder->children->links) return ASK_PYTHON;
    if (folder->until == NEVER || folder->since <= terms.doubted_before) return ASK_PYTHON;
    /* A client keeps a folder's names, also missing ones, until it sees the folder change. */
    if (folder->cache_seconds && !is_vouched(&folder->node, time)) return ASK_PYTHON;
    size_t name_at = write_path(&folder->node, text, PATH_MAX) + 1;
    if (name_at + name.size >= PATH_MAX) return ASK_PYTHON;
    memcpy(text + name_at, name.name, name.size);
    text[name_at + name.size] = 0;
    bool is_in_doubt = node && !is_vouched(node, time) &&
                       (node->vouched == NEVER || !vouches(time - folder->cache_seconds, time));
    bool may_be_in_the_way = node && !S_ISREG(attributes_of(node)->mode) && !access_is_checked();
    *question = (struct question){
        .folder = folder->node.id, .node = node ? node->id : 0,
        .folder_attributes = *attributes_of(&folder->node), .device = folder->device,
        .cache_seconds = folder->cache_seconds, .checks_on_client = folder->checks_on_client,
        .from_server = is_in_doubt || may_be_in_the_way,
        .name_at = name_at};
    return ASK_SOURCE;
}

/* Python may want to see the lookups of a job that comes back. An open would tell it nothing. */
static enum verdict prepare(struct folder *folder, struct node *node, struct key name, double time,
                            struct question *question, question_text text) {
    if (time >= folder->until) return ASK_PYTHON;
    return put_question(folder, node, name, time, question, text);
}

/* It begins before the caller is known, so that a number which has changed hands voids it. */
static struct right right_of(const struct fuse_in_header *in) {
    struct right right = access_right(0, nanos_on(CLOCK_MONOTONIC) * 1e-9 + terms.ttl);
    right.identity = caller_identity(in);
    return right;
}

/* Python remembers who was shown the files that are not cached. */
static enum verdict look_up_as_user(const struct fuse_in_header *in, struct folder *folder,
                                    struct key name, double time, struct answer *answer,
                                    struct question *question, question_text text) {
    struct right right = right_of(in);
    struct node *node = set_find(folder->children, name);
    if (!right.identity || (node && !is_offered(node, CURRENT | NAMED))) return ASK_PYTHON;
    if (as_folder(node)) {
        if (may_enter(right.identity, node->id)) return lend(node, time, answer);
    } else if (node) {
        if (!(delegation_flags(node->id) & MAY_OPEN)) return ASK_PYTHON;
        if (delegation_has_reader(node->id, right.identity) && holds(node, time))
            return lend(node, time, answer);
    }
    enum verdict verdict = prepare(folder, node, name, time, question, text);
    question->right = right;
    return verdict;
}

/* The kernel does not say by which of a file's names a caller came. A file that is passed through
 * needs the cache disk, which only the readers of /dev/fuse may use. */
bool nodes_ask_to_open(const struct fuse_in_header *in, struct question *question,
                       question_text text) {
    NODES_LOCKED;
    struct right right = right_of(in);
    struct node *node = by_id(in->nodeid);
    if (!node || !is_offered(node, CURRENT | NAMED)) return false;
    if (access_is_checked() && (!right.identity || attributes_of(node)->nlink != 1)) return false;
    if ((delegation_flags(node->id) & (MAY_OPEN | MAY_PASS)) != MAY_OPEN) return false;
    struct key name = {0, name_of(node), node->name_size};
    enum verdict verdict = put_question(node->parent, node, name, now(), question, text);
    question->right = right;
    return verdict == ASK_SOURCE;
}

static bool is_for_python(const struct fuse_in_header *in, const char *name) {
    return thread_is_relayed(in->pid) || !strncmp(name, OWN_PREFIX, strlen(OWN_PREFIX));
}

bool nodes_ask_to_create(const struct fuse_in_header *in, const char *name,
                         struct question *question, question_text text) {
    if (access_is_checked() || is_for_python(in, name)) return false;
    NODES_LOCKED;
    struct folder *folder = as_folder(by_id(in->nodeid));
    if (!folder || by_name(folder, name)) return false;
    struct key key = {0, name, strlen(name)};
    return prepare(folder, NULL, key, now(), question, text) == ASK_SOURCE;
}

/* FUSE does not say whether a lookup is for mkdir, O_EXCL or the like, which only the source may
 * refuse. This follows `may_be_in_the_way` in namespace/lookups.py. */
enum verdict nodes_look_up(const struct fuse_in_header *in, struct answer *answer,
                           struct question *question, question_text text) {
    struct key name = {0, (const char *)(in + 1), strlen((const char *)(in + 1))};
    if (is_for_python(in, name.name)) return ASK_PYTHON;
    NODES_LOCKED;
    double time = now();
    struct folder *folder = as_folder(by_id(in->nodeid));
    if (!folder) return ASK_PYTHON;
    if (access_is_checked()) return look_up_as_user(in, folder, name, time, answer, question, text);
    struct node *node = set_find(folder->children, name);
    if (!node) return prepare(folder, NULL, name, time, question, text);
    bool is_plain = is_offered(node, CURRENT | NAMED);
    if (is_plain && node->offers & LASTING) return lend(node, time, answer);
    if (node->lent > time || node->state != STABLE) return ASK_PYTHON;
    if (!S_ISREG(attributes_of(node)->mode)) {
        if (!is_plain || (as_folder(node) && as_folder(node)->attrs_checked == NEVER))
            return ASK_PYTHON;
        if (time < folder->busy_until && holds(node, time)) return lend(node, time, answer);
    } else if (node->checked > NEVER && holds(node, time)) {
        return is_plain ? lend(node, time, answer) : ASK_PYTHON;
    }
    return prepare(folder, node, name, time, question, text);
}

enum verdict nodes_stat(uint64_t id, struct answer *answer, struct question *question,
                        question_text text) {
    NODES_LOCKED;
    double time = now();
    struct node *node = by_id(id);
    if (!node || !is_offered(node, CURRENT) || !(delegation_flags(id) & MAY_STAT))
        return ASK_PYTHON;
    if (holds(node, time)) {
        describe(node, time, answer);
        return ANSWERED;
    }
    if (!is_offered(node, NAMED) || access_is_checked()) return ASK_PYTHON;
    struct key name = {0, name_of(node), node->name_size};
    return prepare(node->parent, node, name, time, question, text);
}

bool nodes_confirm(const struct question *question, const char *name,
                   const struct attributes *found) {
    double asked = question->asked;
    double true_at = question->from_server ? asked : asked - question->cache_seconds;
    NODES_LOCKED;
    struct node *node = by_name(as_folder(by_id(question->folder)), name);
    return node && node->id == question->node && node_renew(node, found, asked, true_at);
}

bool nodes_answer(const struct question *question, const char *name, bool is_lookup,
                  struct answer *answer) {
    NODES_LOCKED;
    struct node *node = by_name(as_folder(by_id(question->folder)), name);
    if (!node || !is_offered(node, CURRENT | NAMED) || node->checked < question->asked)
        return false;
    if (question->right.identity && !access_holds(question->right)) return false;
    if (question->right.identity && as_folder(node)) allow_to_enter(question->right, node->id);
    if (is_lookup) lend(node, now(), answer);
    else describe(node, now(), answer);
    return is_lookup || node->id == question->node;
}

bool nodes_confirm_missing(const struct question *question, const char *name) {
    NODES_LOCKED;
    struct folder *folder = as_folder(by_id(question->folder));
    if (!folder || by_name(folder, name) || folder->children->links) return false;
    if (question->right.identity && !access_holds(question->right)) return false;
    use_of(question->folder)->misses++;
    return true;
}

bool node_is_sure(uint64_t id, bool within_ttl, uint64_t *number) {
    NODES_LOCKED;
    double time = now();
    const struct node *node = by_id(id);
    if (!node || !is_offered(node, CURRENT) || !is_vouched(node, time)) return false;
    *number = node->number;
    if (within_ttl) return holds(node, time);
    return node->offers & LASTING || node->checked > terms.doubted_before;
}

bool node_prepare_fetch(uint64_t id, struct attributes *version, char path[PATH_MAX]) {
    NODES_LOCKED;
    double time = now();
    struct node *node = by_id(id);
    if (!node || !is_offered(node, CURRENT | NAMED) || node->pages == STALE_PAGES) return false;
    if (!is_vouched(node, time) && !holds(node, time)) return false;
    if (write_path(node, path, PATH_MAX) == PATH_MAX) return false;
    node->pages = CURRENT_PAGES;
    *version = *attributes_of(node);
    return true;
}

uint64_t node_size(uint64_t id) {
    NODES_LOCKED;
    const struct node *node = by_id(id);
    return node ? attributes_of(node)->size : 0;
}

/* Python hears of it later, and by then the kernel may have looked the name up again. */
void node_note_forget(uint64_t id, uint64_t references) {
    NODES_LOCKED;
    struct node *node = by_id(id);
    if (node && journal_count(id, 0) <= (int64_t)references) node->lent = NEVER;
}

size_t nodes_take_busy(struct folder_use uses[MAX_BUSY_FOLDERS]) {
    NODES_LOCKED;
    size_t count = 0;
    for (size_t i = 0; is_any_busy && i < MAX_BUSY_FOLDERS; i++) {
        if (busy[i].folder) uses[count++] = busy[i];
        busy[i].folder = 0;
    }
    is_any_busy = false;
    return count;
}

void thread_set_relayed(uint32_t thread, bool is_relayed) {
    uint64_t bit = 1ull << thread % 64;
    if (is_relayed) relayed[thread % MAX_PIDS / 64] |= bit;
    else relayed[thread % MAX_PIDS / 64] &= ~bit;
}

bool thread_is_relayed(uint32_t thread) { return relayed[thread % MAX_PIDS / 64] >> thread % 64 & 1; }
