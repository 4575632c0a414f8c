/* The threads carry requests from /dev/fuse to Python's sockets, and pyfuse3's replies back. */
#include "relay.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../index/locks.h"
#include "../journal/journal.h"
#include "../journal/pending.h"
#include "../transfer/runs.h"
#include "../transfer/writes.h"
#include "affinity.h"
#include "channel.h"
#include "cold_opens.h"
#include "creates.h"
#include "openers.h"
#include "reads.h"
#include "replies.h"
#include "serve.h"
#include "stalls.h"
#include "turns.h"

#define MAX_THREADS (MAX_READERS + 5) /* the follower is a reader */
#define WAKE_SIGNAL (SIGRTMIN + 1)
#define LONG_WRITE (32 << 10)
#define FORGETS_A_MESSAGE 1024
#define STOP_NANOS NANOS /* a thread that is stuck on the disk is left behind */
_Static_assert(MAX_THREADS <= JOURNAL_BUFFERS, "each thread has a buffer in the journal");

/* `relay_start` fills these in. After that each thread writes only its own `steps` and buffer. */
static struct thread {
    _Alignas(64) pthread_t id;
    char *buffer;
    atomic_uint steps; /* odd from before it reads a request until Python has heard of its locks */
} threads[MAX_THREADS];

static int device, ended, thread_count; /* set by `relay_start` */
static struct channel pyfuse3, extras;
static atomic_bool stopping;
static atomic_int failure;
static atomic_int bell = -1; /* for the next request */

/* An error that no retry is known to mend ends the daemon, rather than hang the mount. */
static void end(int error) {
    if (!stopping && error) failure = error;
    eventfd_write(ended, 1);
}

static struct payload keep_payload(struct fuse_in_header *in) {
    struct fuse_write_in *request = (void *)(in + 1);
    struct payload payload = {malloc(request->size + 1), in->unique, request->size, request->flags,
                              request->write_flags & FUSE_WRITE_CACHE};
    if (payload.data) memcpy(payload.data, request + 1, payload.size);
    return payload;
}

/* A write of 1 MB does not fit a plain user's socket, so Python gets a pointer in its place. */
static bool send_write(struct fuse_in_header *in) {
    struct {
        struct fuse_in_header in;
        struct fuse_write_in request;
        struct payload payload;
    } message = {*in, *(struct fuse_write_in *)(in + 1), keep_payload(in)};
    if (!message.payload.data) return false;
    message.in.len = sizeof message;
    message.request.size = sizeof message.payload;
    if (channel_send(&pyfuse3, &message, sizeof message)) return true;
    free(message.payload.data);
    return false;
}

/* The kernel may forget more nodes at once than a message holds. */
static bool send_forgets(struct fuse_in_header *in) {
    struct fuse_batch_forget_in *batch = (void *)(in + 1);
    struct fuse_forget_one *first = (void *)(batch + 1);
    bool sent = true;
    for (uint32_t i = 0; i < batch->count; i++) journal_count(first[i].nodeid, -first[i].nlookup);
    for (uint32_t done = 0, total = batch->count; done < total; done += batch->count) {
        batch->count = total - done < FORGETS_A_MESSAGE ? total - done : FORGETS_A_MESSAGE;
        memmove(first, first + done, batch->count * sizeof *first);
        in->len = (char *)(first + batch->count) - (char *)in;
        sent &= channel_send(&pyfuse3, in, in->len);
    }
    return sent;
}

static bool send_request(struct fuse_in_header *in) {
    struct fuse_read_in *read = (void *)(in + 1);
    const struct fuse_lk_in *lock = (void *)(in + 1);
    switch (in->opcode) {
    case FUSE_WRITE:
        return send_write(in);
    case FUSE_BATCH_FORGET:
        return send_forgets(in);
    case FUSE_FORGET:
        journal_count(in->nodeid, -((struct fuse_forget_in *)(in + 1))->nlookup);
        break;
    case FUSE_SETLK:
    case FUSE_SETLKW:
        if (!(lock->lk_flags & FUSE_LK_FLOCK) || lock->lk.type == F_WRLCK) locks_watch(in->nodeid);
        /* fall through */
    case FUSE_GETLK:
    case FUSE_INTERRUPT:
    case FUSE_FALLOCATE:
    case FUSE_LSEEK:
    case OP_COPY_FILE_RANGE:
        return channel_send(&extras, in, in->len);
    case FUSE_READDIRPLUS:
        if (read->size > MAX_MESSAGE) read->size = MAX_MESSAGE;
        /* fall through */
    case FUSE_READ: /* pyfuse3 does not tell these handlers who called */
        read->fh = (read->fh & ((1ull << FH_BITS) - 1)) | (uint64_t)in->pid << FH_BITS;
    }
    return channel_send(&pyfuse3, in, in->len);
}

void relay(struct fuse_in_header *in) {
    struct fuse_out_header out = {sizeof out, -ENOMEM, in->unique};
    /* libfuse does not know it. It is a create in all but its number, with the flag O_TMPFILE. */
    if (in->opcode == OP_TMPFILE) in->opcode = FUSE_CREATE;
    if (in->opcode == FUSE_WRITE && in->len > LONG_WRITE) turn_step_aside();
    if (!pending_begin(in) || !(writes_offer(in) || send_request(in))) reply_deliver(device, &out);
}

/* Python hears of each close that may end one of its locks. Returns whether it also answers: a
 * range lock must be gone from the source when `close` returns. */
static bool report_close(const struct fuse_in_header *in) {
    if (in->opcode != FUSE_FLUSH && in->opcode != FUSE_RELEASE) return false;
    const struct fuse_release_in *release = (const void *)(in + 1);
    bool had_flock = in->opcode == FUSE_RELEASE &&
                     release->release_flags & FUSE_RELEASE_FLOCK_UNLOCK &&
                     !locks_unshare(release->lock_owner);
    if (!had_flock && !locks_are_watched(in->nodeid)) return false;
    bool answers = in->opcode == FUSE_FLUSH;
    if ((answers && !pending_begin(in)) || !channel_send(&extras, in, in->len)) end(ENOMEM);
    return answers;
}

enum outcome { NOTHING, SERVED, RELAYED, ENDED };

static enum outcome take_request(struct thread *self) {
    struct fuse_in_header *in = (void *)self->buffer;
    self->steps++;
    int error = read(device, in, MAX_REQUEST) < 0 ? errno : 0;
    if (!error) handle_released(in);
    bool reported = !error && report_close(in);
    self->steps++;
    /* ENOENT: the request was interrupted on its way. */
    if (error == EINTR || error == EAGAIN || error == ENOENT) return NOTHING;
    if (error) {
        end(error == ENODEV || error == ECONNABORTED ? 0 : error);
        return ENDED;
    }
    int to_ring = bell < 0 ? -1 : atomic_exchange(&bell, -1);
    if (to_ring >= 0) eventfd_write(to_ring, 1);
    openers_note(in);
    bool served = !reported && (cold_opens_serve(in) || serve(device, in, self->buffer + 4096));
    if (!reported && !served && !cold_opens_offer(in) && !creates_offer(in)) relay(in);
    in->opcode = 0; /* it is answered, or has a record */
    return served ? SERVED : RELAYED;
}

static void *read_requests(void *thread) {
    struct thread *self = thread;
    stalls_enrol();
    for (enum outcome last = NOTHING; last != ENDED; last = take_request(self)) {
        turn_await(device, last == SERVED ? (void *)self->buffer : NULL);
        if (stopping) break;
    }
    return NULL;
}

static struct thread *follower;

static void interrupt_follower(void) { pthread_kill(follower->id, WAKE_SIGNAL); }

static void *follow_callers(void *self) {
    const struct fuse_in_header *in = (void *)((struct thread *)self)->buffer;
    stalls_enrol();
    while (affinity_await_run() && !stopping) {
        enum outcome last = take_request(self);
        if (last == ENDED) break;
        if (last == RELAYED) affinity_end_run();
        if (last == SERVED) affinity_note_request(in->pid);
    }
    return NULL;
}

/* It never uses the cache disk, so it is free when that hangs with all the others in it. */
static void *stand_by(void *self) {
    do stalls_await_suspension();
    while (!stopping && take_request(self) != ENDED);
    return NULL;
}

static void *carry_replies(void *unused) {
    static _Alignas(struct fuse_out_header) char buffer[MAX_REQUEST];
    struct fuse_out_header *out = (void *)buffer;
    while (!stopping) {
        ssize_t size = recv(pyfuse3.socket, out, MAX_REQUEST, 0);
        if (size < 0 && errno == EINTR) continue;
        if (size <= 0) {
            end(size ? errno : EPIPE);
            return NULL;
        }
        reply_deliver(device, out);
    }
    return unused;
}

static void *drain_pyfuse3(void *unused) {
    end(channel_drain(&pyfuse3));
    return unused;
}

static void *drain_extras(void *unused) {
    end(channel_drain(&extras));
    return unused;
}

static int spawn(void *(*run)(void *), bool reads_requests) {
    struct thread *thread = &threads[thread_count];
    /* A kill during a page fault would make the kernel fail the request that it was copying. */
    if (reads_requests) thread->buffer = memset(journal_buffer(thread_count), 0, MAX_REQUEST);
    int error = pthread_create(&thread->id, NULL, run, thread);
    if (!error) {
        pthread_setname_np(thread->id, "cachefs-fast");
        thread_count++;
    }
    return error;
}

static void wake(int signal) { (void)signal; }

int relay_start(int fuse_device, int pyfuse3_socket, int extras_socket, int event, int processors) {
    /* Some never wait for the source. The others may, which spares a request the trip to a worker,
     * and any waits while the cache disk reads. */
    int on_duty = processors < 2 ? 2 : processors > 16 ? 16 : processors;
    int waiters = on_duty < 8 ? 8 : on_duty, readers = on_duty + waiters;
    device = fuse_device;
    ended = event;
    writes_attach(device, turn_change_source);
    channel_open(&pyfuse3, pyfuse3_socket);
    channel_open(&extras, extras_socket);
    sigaction(WAKE_SIGNAL, &(struct sigaction){.sa_handler = wake}, NULL);
    cold_opens_attach(device);
    creates_attach(device);
    reads_start();
    runs_attach(device, relay);
    turns_start(processors, waiters);
    affinity_attach(turn_call, interrupt_follower);
    follower = &threads[thread_count];
    int error = spawn(follow_callers, true);
    if (!error) error = spawn(drain_pyfuse3, false);
    if (!error) error = spawn(drain_extras, false);
    if (!error) error = spawn(carry_replies, false);
    if (!error) error = spawn(affinity_watch, false);
    if (!error) error = spawn(stand_by, true);
    while (!error && readers-- && thread_count < MAX_THREADS)
        error = spawn(read_requests, true);
    return error;
}

bool relay_again(uint64_t unique) {
    const struct fuse_in_header *found = pending_request(unique);
    struct fuse_in_header *in = found ? malloc(found->len) : NULL;
    if (!in) return !found;
    memcpy(in, found, found->len);
    /* This thread may not use the disk, so it needs no room for a read's bytes. */
    if (!report_close(in)) {
        if (serve(device, in, NULL)) pending_end(unique);
        else relay(in);
    }
    free(in);
    return true;
}

void relay_ring_at_request(int event) { bell = event; }

int relay_failure(void) { return failure; }

/* Only a signal tells a thread that waits for a request from one that has just got one. */
bool relay_barrier(uint64_t token) {
    unsigned seen[MAX_THREADS];
    for (int i = 0; i < thread_count; i++) seen[i] = threads[i].steps;
    for (bool waiting = true; waiting && !stopping; usleep(20 * waiting)) {
        waiting = false;
        for (int i = 0; i < thread_count; i++)
            if (seen[i] & 1 && threads[i].steps == seen[i]) {
                waiting = true;
                pthread_kill(threads[i].id, WAKE_SIGNAL);
            }
    }
    struct fuse_in_header marker = {.len = sizeof marker, .unique = token};
    return channel_send(&extras, &marker, sizeof marker);
}

void relay_stop(void) {
    if (!thread_count || atomic_exchange(&stopping, true)) return;
    channel_close(&pyfuse3);
    channel_close(&extras);
    turns_stop();
    affinity_stop();
    stalls_suspend(relay);
    /* A thread may be about to block when the signal comes, so send it until the thread ends.
     * Each round sends it to all: on a busy machine the follower alone may use up the time. */
    bool is_joined[MAX_THREADS] = {0};
    int left = thread_count;
    int64_t deadline = nanos_on(CLOCK_MONOTONIC) + STOP_NANOS;
    for (; left && nanos_on(CLOCK_MONOTONIC) < deadline; usleep(200))
        for (int i = 0; i < thread_count; i++) {
            if (is_joined[i]) continue;
            is_joined[i] = !pthread_tryjoin_np(threads[i].id, NULL);
            if (is_joined[i]) left--;
            else pthread_kill(threads[i].id, WAKE_SIGNAL);
        }
    for (int i = 0; i < thread_count; i++)
        if (!is_joined[i]) pthread_detach(threads[i].id);
}
