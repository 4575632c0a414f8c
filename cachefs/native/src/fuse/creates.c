/* Through pyfuse3 and a thread of Python, a create costs more than a fast NAS takes for all of a
 * small file. So during a bulk the source's part comes first, and Python is woken once, to take the
 * file into its table and give the reply.
 *
 * The worker notes an intent as recovery/replay.py does, so a kill makes no file twice. Whatever
 * has changed nothing on the source is relayed, as if no worker had tried.
 */
#include "creates.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../engine/engine.h"
#include "../engine/paths.h"
#include "../index/answers.h"
#include "../journal/pending.h"
#include "probes.h"
#include "relay.h"
#include "replies.h"
#include "turns.h"

struct terms_of_bulk { int64_t until; uint16_t number; double ahead; };

/* Its worker owns it, and then the list. The request's record lasts until the reply. */
struct create {
    struct order order;
    struct create *next;
    struct question question;
    double ahead;
    bool was_tried;
    struct creation result;
    char text[];
};

static int device = -1, bell = -1; /* set before any is allowed */
/* It guards all below. No other lock is taken under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct terms_of_bulk terms;
static struct create *done;
static unsigned begun;

void creates_attach(int fuse_device) { device = fuse_device; }

int creates_start(void) { return bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }

unsigned creates_allow(double seconds, uint16_t number, double ahead) {
    LOCKED;
    terms = (struct terms_of_bulk){nanos_on(CLOCK_MONOTONIC) + seconds * NANOS, number, ahead};
    return begun;
}

static bool begin(struct terms_of_bulk *now) {
    LOCKED;
    *now = terms;
    bool is_allowed = nanos_on(CLOCK_MONOTONIC) < terms.until;
    begun += is_allowed;
    return is_allowed;
}

static void end(struct create *self) {
    free(self);
    LOCKED;
    begun--;
}

static void make_file(struct create *self, int folder, const struct fuse_create_in *request) {
    struct creation *result = &self->result;
    const struct question *question = &self->question;
    int64_t began = nanos_on(CLOCK_MONOTONIC);
    mode_t own = umask(request->umask);
    result->fd = openat(folder, result->name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                        request->mode & ALLPERMS);
    result->error = result->fd < 0 ? errno : 0;
    umask(own);
    if (!result->error) {
        result->error = examine(result->fd, "", AT_STATX_SYNC_AS_STAT, question->device,
                                question->folder_attributes.dev, &result->attributes);
        if (result->error) close(result->fd);
    }
    result->seconds = (nanos_on(CLOCK_MONOTONIC) - began) * 1e-9;
}

static enum lane create_on_source(struct order *order) {
    struct create *self = (struct create *)order;
    uint64_t unique = self->result.unique;
    /* Each time, since a worker that this one has started shares its umask. */
    int folder = unshare(CLONE_FS) ? -1 : probes_open_folder(&self->question, self->text);
    if (folder < 0) return ORDER_DONE;
    self->was_tried = pending_create(unique, nanos_on(CLOCK_REALTIME) * 1e-9 + self->ahead);
    if (self->was_tried) make_file(self, folder, (const void *)(pending_request(unique) + 1));
    probes_close_folder(folder);
    return ORDER_DONE;
}

static void conclude(struct order *order) {
    struct create *self = (struct create *)order;
    uint64_t unique = self->result.unique;
    if (!self->was_tried || self->result.error == EEXIST) {
        pending_undo(unique);
        if (!relay_again(unique)) creates_fail(unique, ENOMEM);
        return end(self);
    }
    pthread_mutex_lock(&lock);
    bool rings = !done;
    self->next = done;
    done = self;
    pthread_mutex_unlock(&lock);
    if (rings) eventfd_write(bell, 1);
}

static struct create *new_create(const struct fuse_in_header *in, struct terms_of_bulk now) {
    static const struct order_kind kind = {create_on_source, NULL, conclude};
    const struct fuse_create_in *request = (const void *)(in + 1);
    struct question question;
    question_text text;
    if (!nodes_ask_to_create(in, (const char *)(request + 1), &question, text)) return NULL;
    if (question.folder_attributes.dev != now.number) return NULL;
    size_t size = question.name_at + strlen(text + question.name_at) + 1;
    struct create *self = malloc(sizeof *self + size);
    if (!self) return NULL;
    *self = (struct create){.order.kind = &kind, .question = question, .ahead = now.ahead};
    memcpy(self->text, text, size);
    self->result = (struct creation){.unique = in->unique, .folder = in->nodeid,
                                     .name = self->text + question.name_at, .flags = request->flags};
    return self;
}

bool creates_offer(const struct fuse_in_header *in) {
    struct terms_of_bulk now;
    if (in->opcode != FUSE_CREATE) return false;
    uint32_t flags = ((const struct fuse_create_in *)(in + 1))->flags;
    if ((flags & (O_ACCMODE | O_APPEND)) != O_WRONLY || !begin(&now)) return false;
    struct create *self = new_create(in, now);
    bool is_taken = self && pending_begin(in);
    if (is_taken) turn_change_source(&self->order);
    else end(self);
    return is_taken;
}

void creates_take(void (*visit)(void *, const struct creation *), void *context) {
    eventfd_t rings;
    eventfd_read(bell, &rings);
    pthread_mutex_lock(&lock);
    struct create *latest = done;
    done = NULL;
    pthread_mutex_unlock(&lock);
    for (struct create *self = latest, *next; self; self = next) {
        next = self->next;
        visit(context, &self->result);
        end(self);
    }
}

/* In the form that pyfuse3 sends, which replies.c completes. */
void creates_answer(uint64_t unique, const struct answer *answer, uint64_t fh, bool is_direct) {
    struct { struct fuse_out_header out; struct fuse_entry_out entry; struct open_reply opened; }
        reply = {{sizeof reply, 0, unique}, describe_entry(answer),
                 {fh, FOPEN_KEEP_CACHE | (is_direct ? FOPEN_DIRECT_IO : 0), 0}};
    reply_deliver(device, &reply.out);
}

void creates_fail(uint64_t unique, int error) {
    reply_deliver(device, &(struct fuse_out_header){sizeof(struct fuse_out_header), -error, unique});
}
