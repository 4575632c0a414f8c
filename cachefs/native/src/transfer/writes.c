/* A delegation has no thread. Each request becomes an order, which reads the request from its
 * record in the journal, so a source that hangs leaves /dev/fuse its readers. */
#include "writes.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../engine/paths.h"
#include "../index/answers.h"
#include "../journal/pending.h"

#define MOST_SPANS 4096
#define TIMES (FATTR_ATIME | FATTR_MTIME | FATTR_ATIME_NOW | FATTR_MTIME_NOW)

/* What became of a request. Each but the first ends the delegation. */
enum fate { SERVED, SERVED_LAST, UNANSWERED, HANDED_BACK, RELEASED };

struct turn { struct order order; struct write_delegation *delegation; };

/* It guards the list of those that take requests. Only the engine's lock is taken under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct write_delegation *takers;
static int device = -1; /* these two are set before the threads start */
static void (*change_source)(struct order *);

void writes_attach(int fuse_device, void (*how)(struct order *)) {
    device = fuse_device;
    change_source = how;
}

static void reply_written(uint64_t unique, uint32_t size) {
    struct fuse_write_out out = {.size = size};
    reply(device, unique, 0, &out, sizeof out);
}

void writes_answer(uint64_t unique, int error, uint32_t size) {
    if (error) reply(device, unique, error < FIRST_KERNEL_ERRNO ? error : EIO, NULL, 0);
    else reply_written(unique, size);
    pending_end(unique);
}

void writes_answer_release(uint64_t unique) {
    reply(device, unique, 0, NULL, 0);
    pending_end(unique);
}

static bool take_stat(struct write_delegation *self, int freshness, struct attributes *found) {
    struct statx s;
    int64_t began = nanos_on(CLOCK_MONOTONIC);
    if (statx(self->fd, "", AT_EMPTY_PATH | freshness, STATX_BASIC_STATS | STATX_BTIME, &s))
        return false;
    self->report.stat_nanos += nanos_on(CLOCK_MONOTONIC) - began;
    take_attributes(&s, self->terms.known.dev, found);
    return true;
}

static bool learn_stamps(struct write_delegation *self) {
    self->report.has_stamps = take_stat(self, AT_STATX_SYNC_AS_STAT, &self->report.found);
    return self->report.has_stamps;
}

static enum fate fail(struct write_delegation *self) {
    if (self->current) self->report.error = errno;
    else self->order.error = errno;
    return UNANSWERED;
}

static bool have_same_stamps(const struct attributes *one, const struct attributes *other) {
    return one->size == other->size && one->mtime == other->mtime && one->ctime == other->ctime;
}

/* With O_APPEND the source picks the offset. */
static ssize_t put(const struct write_delegation *self, const char *data, size_t size,
                   uint64_t *offset) {
    bool appends = self->terms.appends;
    ssize_t done;
    do done = appends ? write(self->fd, data, size) : pwrite(self->fd, data, size, *offset);
    while (done < 0 && errno == EINTR);
    if (done <= 0 || !appends) return done;
    off_t end = lseek(self->fd, 0, SEEK_CUR);
    if (end < 0) return -1;
    *offset = end - done;
    return done;
}

static bool make_place_for_span(struct write_report *report) {
    bool is_full = !(report->count & (report->count - 1));
    if (!is_full) return true;
    if (report->count == MOST_SPANS) return false;
    struct span *spans = realloc(report->spans, MAX(1, 2 * report->count) * sizeof *spans);
    if (spans) report->spans = spans;
    return spans;
}

static void spool_written(struct write_delegation *self, const char *data) {
    struct write_report *report = &self->report;
    struct span span = report->last;
    size_t size = span.end - span.start;
    if (!size) return;
    span.is_stored = self->spool && spool_add(self->spool, span.start, data, size);
    struct span *before = report->count ? &report->spans[report->count - 1] : NULL;
    if (before && before->end == span.start && before->is_stored == span.is_stored)
        before->end = span.end;
    else report->spans[report->count++] = span;
    if (span.start) return;
    report->head_size = MIN(size, HEAD_BYTES);
    memcpy(report->head, data, report->head_size);
}

static enum fate make_write(struct write_delegation *self, uint64_t offset, const char *data,
                            size_t size) {
    struct write_report *report = &self->report;
    bool is_watched = self->terms.stat_nanos > 0;
    report->last = (struct span){offset, offset + size, false};
    if (self->terms.checks) {
        /* The client's cached stamps would hide a change that our own is about to cover. */
        struct attributes found;
        if (!take_stat(self, AT_STATX_FORCE_SYNC, &found)) return fail(self);
        report->has_changed = !have_same_stamps(&found, &report->found);
        if (report->has_changed && !self->current) report->found = found;
        if (report->has_changed) return HANDED_BACK;
    }
    if (self->current && self->terms.appends) pending_append(self->current, offset);
    uint64_t landed = offset;
    report->has_stamps = false;
    report->is_flushed = false;
    ssize_t done = put(self, data, size, &landed);
    if (done < 0) return fail(self);
    report->bytes += done;
    if (self->terms.syncs && fdatasync(self->fd)) return fail(self);
    report->last = (struct span){landed, landed + done, false};
    if (is_watched) learn_stamps(self);
    report->has_strayed = landed != offset;
    if (report->has_strayed) return UNANSWERED;
    /* Before the reply, after which a lookup must show it. */
    if (done) self->size = MAX(self->size, landed + done);
    bool is_in_doubt = is_watched && !(report->has_stamps && report->found.size == self->size);
    bool answers = self->current && !is_in_doubt;
    if (answers) reply_written(self->current, done);
    spool_written(self, data);
    if (!answers) return UNANSWERED;
    return is_watched && report->stat_nanos >= self->terms.stat_nanos ? SERVED_LAST : SERVED;
}

static enum fate serve_write(struct write_delegation *self, const struct fuse_write_in *request) {
    bool appends = request->flags & O_APPEND;
    bool is_inside = request->offset >= self->requests.start &&
                     request->offset + request->size <= self->requests.end;
    if (request->write_flags & FUSE_WRITE_CACHE || !is_inside) return HANDED_BACK;
    if (appends != self->terms.appends || (appends && request->offset != self->size))
        return HANDED_BACK;
    if (!make_place_for_span(&self->report)) return HANDED_BACK;
    return make_write(self, request->offset, (const char *)(request + 1), request->size);
}

static struct timespec time_to_set(uint32_t valid, uint32_t given, uint32_t now, uint64_t seconds,
                                   uint32_t nanos) {
    if (!(valid & given)) return (struct timespec){.tv_nsec = UTIME_OMIT};
    return valid & now ? (struct timespec){.tv_nsec = UTIME_NOW} : (struct timespec){seconds, nanos};
}

/* Setting times can be repeated, so Python gets whatever goes wrong, and tries again. */
static enum fate serve_times(struct write_delegation *self, const struct fuse_in_header *header) {
    const struct fuse_setattr_in *in = (const void *)(header + 1);
    struct timespec times[] = {
        time_to_set(in->valid, FATTR_ATIME, FATTR_ATIME_NOW, in->atime, in->atimensec),
        time_to_set(in->valid, FATTR_MTIME, FATTR_MTIME_NOW, in->mtime, in->mtimensec)};
    const struct attributes *found = &self->report.found;
    self->report.has_stamps = false;
    if (futimens(self->fd, times) || !learn_stamps(self) || found->size != self->size)
        return HANDED_BACK;
    struct answer answer = {.attributes = *found};
    answer.attributes.ino = self->requests.shown_ino;
    reply_with_node(device, header, &answer);
    return SERVED;
}

static bool starts_with_a_magic(const struct write_delegation *self) {
    const struct write_report *report = &self->report;
    for (const char *magic = self->requests.magics; *magic; magic += strlen(magic) + 1)
        if (report->head_size && !memcmp(report->head, magic, MIN(strlen(magic), report->head_size)))
            return true;
    return false;
}

/* The source reports at any close what it could not write. The stamps come before the reply, after
 * which another machine may be told that the file is its own. */
static enum fate serve_flush(struct write_delegation *self) {
    if (starts_with_a_magic(self)) return HANDED_BACK;
    int copy = fcntl(self->fd, F_DUPFD_CLOEXEC, 0);
    if (copy < 0) return HANDED_BACK;
    self->report.is_flushed = true;
    if (close(copy)) return fail(self);
    if (!self->report.has_stamps && !learn_stamps(self)) return HANDED_BACK;
    reply(device, self->current, 0, NULL, 0);
    return SERVED;
}

static enum fate serve(struct write_delegation *self) {
    const struct fuse_in_header *in = pending_request(self->current);
    if (in->opcode == FUSE_WRITE) return serve_write(self, (const void *)(in + 1));
    if (in->opcode == FUSE_SETATTR) return serve_times(self, in);
    return in->opcode == FUSE_FLUSH ? serve_flush(self) : RELEASED;
}

static void stop_taking(struct write_delegation *self) {
    if (!self->takes_more) return;
    self->takes_more = false;
    struct write_delegation **at = &takers;
    while (*at != self) at = &(*at)->next;
    *at = self->next;
}

/* Returns whether the worker has another request. If not, the delegation is no longer its own. */
static bool end_turn(struct write_delegation *self, enum fate fate) {
    if (fate == UNANSWERED) self->report.unanswered = self->current;
    else if (fate == HANDED_BACK) self->report.handed_back[0] = self->current;
    else if (fate == RELEASED) self->report.release = self->current;
    else pending_end(self->current);
    LOCKED;
    if (fate != SERVED) stop_taking(self);
    self->current = self->waiting;
    self->waiting = 0;
    if (self->takes_more) {
        self->is_busy = self->current;
        return self->is_busy;
    }
    self->report.handed_back[1] = self->current;
    engine_finish(&self->order);
    return false;
}

static enum lane take_turn(struct order *order) {
    struct write_delegation *self = ((struct turn *)order)->delegation;
    enum fate fate;
    if (self->current) fate = serve(self);
    else fate = make_write(self, self->only.offset, self->only.data, self->only.size);
    return end_turn(self, fate) ? LANE_CHANGE : ORDER_DONE;
}

static void give_up(struct write_delegation *self, int error) {
    if (!self->current) self->order.error = error;
    end_turn(self, HANDED_BACK);
}

static void release_turn(struct order *order) {
    if (order->error) give_up(((struct turn *)order)->delegation, order->error);
    free(order);
}

static void start_turn(struct write_delegation *self) {
    static const struct order_kind kind = {take_turn, NULL, release_turn};
    struct turn *turn = malloc(sizeof *turn);
    if (turn) *turn = (struct turn){{.kind = &kind, .is_awaited = !self->current}, self};
    if (turn && identity_copy(&turn->order.who, &self->order.who)) {
        if (self->requests.closes) return change_source(&turn->order);
        return engine_submit(&turn->order, LANE_CHANGE);
    }
    free(turn);
    give_up(self, ENOMEM);
}

static void begin(struct write_delegation *self) {
    self->size = self->terms.known.size;
    self->report.found = self->terms.known;
    self->report.has_stamps = self->terms.has_stamps;
}

void writes_make_one(struct write_delegation *self) {
    begin(self);
    self->is_busy = true;
    if (make_place_for_span(&self->report)) start_turn(self);
    else give_up(self, ENOMEM);
}

void writes_delegate(struct write_delegation *self) {
    begin(self);
    LOCKED;
    self->takes_more = true;
    self->next = takers;
    takers = self;
}

void writes_recall(struct write_delegation *self) {
    LOCKED;
    bool ends_now = self->takes_more && !self->is_busy;
    stop_taking(self);
    if (ends_now) engine_finish(&self->order);
}

static bool covers(const struct write_requests *requests, const struct fuse_in_header *in) {
    const void *body = in + 1;
    if (in->nodeid != requests->node) return false;
    switch (in->opcode) {
    case FUSE_WRITE:
        return ((const struct fuse_write_in *)body)->fh == requests->fh;
    case FUSE_FLUSH:
        return requests->closes && ((const struct fuse_flush_in *)body)->fh == requests->fh;
    case FUSE_RELEASE:
        return requests->closes && ((const struct fuse_release_in *)body)->fh == requests->fh;
    case FUSE_SETATTR:
        return requests->sets_times && !(((const struct fuse_setattr_in *)body)->valid & ~TIMES);
    default:
        return false;
    }
}

bool writes_offer(const struct fuse_in_header *in) {
    pthread_mutex_lock(&lock);
    struct write_delegation *self = takers;
    while (self && !covers(&self->requests, in)) self = self->next;
    bool is_taken = self && !self->waiting;
    bool starts = is_taken && !self->is_busy;
    if (starts) {
        self->is_busy = true;
        self->current = in->unique;
    } else if (is_taken) {
        self->waiting = in->unique;
    }
    pthread_mutex_unlock(&lock);
    if (starts && in->opcode == FUSE_RELEASE) end_turn(self, RELEASED); /* it needs no worker */
    else if (starts) start_turn(self);
    return is_taken;
}
