/* A probe is a worker's stat of the name that a LOOKUP, a GETATTR or an OPEN is about.
 *
 * If the name is as the table has it, or is missing from both, the worker replies. If it is a file
 * or a symlink that the table lacks or has otherwise, Python takes that *finding* in, and the reply
 * is made from the table. Anything else, and any wait, goes to Python as if there had been no probe.
 *
 * On a shared mount the worker has the caller's identity, and for an OPEN it opens the file too.
 */
#include "probes.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../engine/engine.h"
#include "../engine/paths.h"
#include "../index/answers.h"
#include "../index/delegations.h"
#include "../journal/pending.h"
#include "affinity.h"
#include "relay.h"
#include "serve.h"
#include "turns.h"

#define FACCESSAT2 439 /* headers older than Linux 5.8 lack it */
#define LEAST_ROUND_TRIP_NANOS 50000 /* a quicker answer came from the client's cache */

/* Its worker owns it, and after a finding Python. Whoever takes it out of `waiting` owns its
 * request. `lock` guards `next` and `link`. */
struct probe {
    struct order order;
    struct probe *next, **link; /* `link` points to it while it is in `waiting` */
    int device;
    int64_t began, round_trip;
    struct question question;
    struct attributes found;
    const char *path, *name;
    struct fuse_in_header in[]; /* the request, and then the question's text */
};

static int root = -1, bell = -1; /* these three are set before probes are allowed */
static char *above;
static atomic_bool allowed, may_clear_doubts;

/* It guards all below. The journal's lock may be taken under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct probe *waiting, *findings;
static struct probe_times times;
static int64_t busy_since;
static struct probe *taken; /* findings that Python has. Only its thread uses this */

bool probes_attach(int source_root, const char *above_root, int findings_bell) {
    root = source_root;
    bell = findings_bell;
    free(above);
    above = strdup(above_root);
    return above;
}

void probes_allow(bool any, bool for_opens_in_doubt) {
    allowed = any;
    may_clear_doubts = for_opens_in_doubt;
}

bool probes_clear_doubts(void) { return may_clear_doubts; }

static void count_busy_time(void) {
    int64_t now = nanos_on(CLOCK_MONOTONIC);
    if (waiting) times.busy_seconds += (now - busy_since) * 1e-9;
    busy_since = now;
}

static void leave_waiting(struct probe *probe) {
    count_busy_time();
    *probe->link = probe->next;
    if (probe->next) probe->next->link = probe->link;
    probe->link = NULL;
}

static bool is_waiting(const struct probe *probe) {
    LOCKED;
    return probe->link;
}

int probes_open_folder(const struct question *question, const char *path) {
    const struct attributes *known = &question->folder_attributes;
    struct attributes found;
    struct stat unused;
    if (question->right.identity && stat(above, &unused)) return -1;
    int fd = *path ? open_beneath(root, path, O_PATH | O_DIRECTORY | O_CLOEXEC) : root;
    if (fd < 0 || fd == root) return fd;
    if (!examine(fd, "", AT_STATX_DONT_SYNC, question->device, known->dev, &found) &&
        found.ino == known->ino && (found.birth == known->birth || !found.birth || !known->birth))
        return fd;
    close(fd);
    return -1;
}

void probes_close_folder(int fd) {
    if (fd != root) close(fd);
}

static int examine_at(struct probe *probe, int folder, const char *name) {
    const struct question *question = &probe->question;
    return examine(folder, name, question->from_server ? AT_STATX_FORCE_SYNC : 0, question->device,
                   question->folder_attributes.dev, &probe->found);
}

/* As `check_open` in source/queries.py. The file may have been swapped for a FIFO or a terminal. */
static int try_opening(struct probe *probe, int folder) {
    bool is_on_client = probe->question.checks_on_client;
    int flags = is_on_client ? O_PATH : O_RDONLY | O_NONBLOCK | O_NOCTTY;
    int fd = openat(folder, probe->name, flags | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0) return errno;
    bool is_refused = is_on_client && syscall(FACCESSAT2, fd, "", R_OK, AT_EACCESS | AT_EMPTY_PATH);
    int error = is_refused ? errno : examine_at(probe, fd, "");
    close(fd);
    return error;
}

static enum lane ask_source(struct order *order) {
    struct probe *probe = (struct probe *)order;
    struct question *question = &probe->question;
    question->asked = nodes_now();
    int folder = is_waiting(probe) ? probes_open_folder(question, probe->path) : -1;
    order->error = ESTALE;
    if (folder < 0) return ORDER_DONE;
    int64_t began = nanos_on(CLOCK_MONOTONIC);
    bool opens = probe->in->opcode == FUSE_OPEN && question->right.identity;
    order->error = opens ? try_opening(probe, folder) : examine_at(probe, folder, probe->name);
    probe->round_trip = nanos_on(CLOCK_MONOTONIC) - began;
    probes_close_folder(folder);
    return ORDER_DONE;
}

static bool reply_from_table(const struct probe *probe) {
    struct answer answer;
    return nodes_answer(&probe->question, probe->name, probe->in->opcode == FUSE_LOOKUP, &answer) &&
           reply_with_node(probe->device, probe->in, &answer);
}

static bool answer_open(struct probe *probe) {
    uint64_t node = probe->question.node;
    if (!probe->question.right.identity) return serve_allowed_open(probe->device, probe->in);
    delegation_add_reader(node, probe->question.right, &probe->found);
    return delegation_has_reader(node, probe->question.right.identity) &&
           access_holds(probe->question.right) && serve_allowed_open(probe->device, probe->in);
}

static void end(struct probe *probe, bool is_answered) {
    if (is_answered) pending_end(probe->in->unique);
    else relay(probe->in);
    free(probe);
}

static void report_finding(struct probe *probe) {
    pthread_mutex_lock(&lock);
    bool rings = !findings;
    probe->next = findings;
    findings = probe;
    pthread_mutex_unlock(&lock);
    if (rings) eventfd_write(bell, 1);
}

/* Returns false if Python has its request. */
static bool end_wait(struct probe *probe) {
    LOCKED;
    if (probe->round_trip >= LEAST_ROUND_TRIP_NANOS)
        times.round_trips[times.count++ % MAX_ROUND_TRIPS] = probe->round_trip * 1e-9;
    if (!probe->link) return false;
    leave_waiting(probe);
    return true;
}

/* A GETATTR has no finding: the notice of the change would void its reply. */
static void conclude(struct order *order) {
    struct probe *probe = (struct probe *)order;
    bool is_lookup = probe->in->opcode == FUSE_LOOKUP;
    if (!end_wait(probe)) {
        free(probe);
    } else if (order->error) {
        end(probe, order->error == ENOENT && is_lookup &&
                       nodes_confirm_missing(&probe->question, probe->name) &&
                       reply(probe->device, probe->in->unique, ENOENT, NULL, 0));
    } else if (nodes_confirm(&probe->question, probe->name, &probe->found)) {
        end(probe, probe->in->opcode == FUSE_OPEN ? answer_open(probe) : reply_from_table(probe));
    } else if (is_lookup && (S_ISREG(probe->found.mode) || S_ISLNK(probe->found.mode))) {
        report_finding(probe);
    } else {
        end(probe, false);
    }
}

bool probe_begin(int device, const struct fuse_in_header *in, const struct question *question,
                 const question_text text) {
    static const struct order_kind kind = {ask_source, NULL, conclude};
    size_t text_size = question->name_at + strlen(text + question->name_at) + 1;
    struct probe *probe = allowed ? malloc(sizeof *probe + in->len + text_size) : NULL;
    if (!probe) return false;
    *probe = (struct probe){.order.kind = &kind, .device = device, .question = *question};
    unsigned identity = question->right.identity;
    if ((identity && !identity_of(identity, &probe->order.who)) || !pending_begin(in)) {
        free(probe->order.who.groups);
        free(probe);
        return false;
    }
    memcpy(probe->in, in, in->len);
    probe->path = memcpy((char *)probe->in + in->len, text, text_size);
    probe->name = probe->path + question->name_at;
    pthread_mutex_lock(&lock);
    count_busy_time();
    probe->began = busy_since;
    probe->next = waiting;
    probe->link = &waiting;
    if (waiting) waiting->link = &probe->next;
    waiting = probe;
    pthread_mutex_unlock(&lock);
    /* Its caller now waits for the source, so polling for its next request would be in vain. */
    affinity_end_run();
    /* Waking a worker costs a tenth of a warm open. Only they take on identities, and an open that
     * a reader concludes could be taken from it on a hung cache disk. */
    if (identity || in->opcode == FUSE_OPEN || !turn_begin_wait()) {
        turn_step_aside();
        engine_submit(&probe->order, LANE_ASK);
        return true;
    }
    ask_source(&probe->order);
    engine_count_source_call(probe->began);
    conclude(&probe->order);
    turn_end_wait();
    return true;
}

void probes_each_finding(void (*visit)(void *, struct finding), void *context) {
    eventfd_t rings;
    eventfd_read(bell, &rings);
    pthread_mutex_lock(&lock);
    struct probe *latest = findings;
    findings = NULL;
    pthread_mutex_unlock(&lock);
    for (struct probe *probe = latest, *next; probe; probe = next) {
        next = probe->next;
        probe->next = taken;
        taken = probe;
    }
    for (const struct probe *probe = taken; probe; probe = probe->next)
        visit(context, (struct finding){&probe->question, probe->name, &probe->found});
}

void probes_resume(void) {
    for (struct probe *probe; (probe = taken);) {
        taken = probe->next;
        end(probe, reply_from_table(probe));
    }
}

void probes_hand_over(double seconds) {
    int64_t cutoff = nanos_on(CLOCK_MONOTONIC) - seconds * NANOS;
    LOCKED;
    for (struct probe *probe = waiting; probe; probe = probe->next) {
        if (probe->began > cutoff) continue;
        leave_waiting(probe);
        relay(probe->in);
    }
}

struct probe_times probes_take_times(void) {
    LOCKED;
    count_busy_time();
    struct probe_times result = times;
    times = (struct probe_times){0};
    if (result.count > MAX_ROUND_TRIPS) result.count = MAX_ROUND_TRIPS;
    return result;
}
