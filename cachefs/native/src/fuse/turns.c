/* Which threads listen to /dev/fuse. For each request the kernel wakes a listener that sleeps, and
 * that costs the caller more than the answer to an open does. So during a run of such quick
 * requests one thread polls for them, and the others rest where the kernel does not look. */
#include "turns.h"

#include <fcntl.h>
#include <poll.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "affinity.h"

#define RUN_TO_REST 16     /* quick requests in a row */
#define BACKLOG_TO_CALL 16 /* requests in a row that were waiting already */
#define POLL_NANOS 50000
#define MOST_SKIPS 63
#define LOAD_NANOS 5000000

static sem_t called;
static int processors; /* the job's, not the host's */
static atomic_int listeners; /* a listener is back at the device within microseconds */
static atomic_int waiters;   /* for the source */
static int most_waiters;
static atomic_uint run;
static atomic_bool ended;
static _Thread_local bool listening;
static _Thread_local unsigned backlog, skips, skipped;

static bool has_request(int device) { return poll(&(struct pollfd){device, POLLIN, 0}, 1, 0); }

static int64_t now(void) { return nanos_on(CLOCK_MONOTONIC); }

/* Where the job's processors are all taken, polling takes one from a caller. The kernel counts
 * runnable threads only for the whole host, so any of them may be the job's. */
static bool has_spare_processor(void) {
    static _Atomic int64_t checked;
    static atomic_bool has_one;
    if (now() - checked > LOAD_NANOS) {
        checked = now();
        char text[64] = "";
        int fd = open("/proc/loadavg", O_RDONLY | O_CLOEXEC);
        int runnable = 0;
        if (fd >= 0) {
            (void)!read(fd, text, sizeof text - 1);
            close(fd);
        }
        sscanf(text, "%*s %*s %*s %d", &runnable);
        has_one = runnable <= processors;
    }
    return has_one;
}

/* Each poll in vain doubles the turns without one. That spares a job which pauses between its
 * calls, or which needs this very processor to make them. */
static void poll_for_next(int device) {
    if (skipped++ < skips) return;
    bool found = false;
    for (int64_t end = now() + POLL_NANOS; !found && now() < end;) found = has_request(device);
    skipped = 0;
    skips = found ? 0 : (2 * skips + 1) & MOST_SKIPS;
}

/* Returns false, at once, to the last listener. */
static bool rest(void) {
    bool may_rest = (--listeners > 0 || affinity_is_following()) && !ended;
    if (may_rest) sem_wait(&called);
    listeners++;
    return may_rest;
}

void turn_await(int device, const struct fuse_in_header *hit) {
    bool was_quick = hit && listening;
    listeners += !listening;
    listening = true;
    if (hit) affinity_note_request(hit->pid);
    else affinity_end_run();
    run = was_quick ? run + (run < RUN_TO_REST) : 0;
    if (affinity_is_following()) return (void)rest();
    if (run < RUN_TO_REST || !has_spare_processor()) return;
    backlog = has_request(device) ? backlog + 1 : 0;
    if (backlog == BACKLOG_TO_CALL) {
        backlog = 0;
        turn_call();
    } else if (!backlog && !rest()) {
        poll_for_next(device);
    }
}

void turn_step_aside(void) {
    if (!listening) return;
    listening = false;
    run = 0;
    if (!--listeners && !affinity_is_following()) turn_call();
}

bool turn_begin_wait(void) {
    if (!listening) return false;
    if (++waiters > most_waiters) {
        waiters--;
        return false;
    }
    turn_step_aside();
    return true;
}

void turn_end_wait(void) { waiters--; }

void turn_submit(struct order *order, enum lane lane) {
    if (order->who.is_set || !turn_begin_wait()) return engine_submit(order, lane);
    affinity_end_run();
    engine_step_here(order, lane);
    turn_end_wait();
}

void turn_change_source(struct order *order) { turn_submit(order, LANE_CHANGE); }

void turn_call(void) {
    int calls;
    if (sem_getvalue(&called, &calls) || calls < 1) sem_post(&called);
}

void turns_start(int usable_processors, int may_wait) {
    most_waiters = may_wait;
    sem_init(&called, 0, 0);
    processors = usable_processors;
}

void turns_stop(void) { ended = true; }
