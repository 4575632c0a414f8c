/* The workers and their lanes. Workers start when they are needed, and end when they are not. */
#include "engine.h"

#include <errno.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../journal/journal.h"
#include "identity.h"

#define IDLE_SECONDS 5
#define STACK_BYTES (512 << 10)
#define CHANGER 19 /* the kind of record, as in journal.py */

struct queue { struct order *first, *last; };

/* Its thread owns it. `lock` guards all but `called`. */
struct worker {
    struct order *order; /* NULL while it is idle */
    enum lane lane;
    uint64_t ticket;
    int64_t since;  /* when its step began */
    unsigned looks; /* by `engine_disk_age`, at this step */
    bool is_given_up;
    sem_t called;
    struct worker *next, *next_idle;
};

static const unsigned widths[LANES] = {
    [LANE_ASK] = 64, [LANE_FETCH] = 96, [LANE_CHANGE] = 64, [LANE_DISK] = MAX_ON_DISK};

/* It guards all below. Only the lock of memory.c is taken under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    unsigned running[LANES];
    struct queue waiting[LANES], done;
    struct worker *workers, *idle;
    struct worker *helpers; /* other threads, while they take a step on the source */
    bool is_open, is_off_disk;
    int bell;
    int64_t answered;
    struct source_calls calls;
} engine;
static uint64_t last_ticket;
static int64_t bounds[MAX_BOUNDS];
static size_t bound_count;

static void push(struct queue *queue, struct order *order) {
    order->next = NULL;
    if (queue->first) queue->last->next = order;
    else queue->first = order;
    queue->last = order;
}

static struct order *pop(struct queue *queue) {
    struct order *order = queue->first;
    if (order) queue->first = order->next;
    return order;
}

static bool is_on_source(enum lane lane) { return lane <= LANE_CHANGE; }

void engine_release(struct order *order) {
    free(order->who.groups);
    order->who.groups = NULL;
    order->kind->release(order);
}

void engine_finish(struct order *order) {
    if (!order->ticket) return engine_release(order);
    pthread_mutex_lock(&lock);
    bool rings = !engine.done.first;
    int bell = engine.bell;
    push(&engine.done, order);
    pthread_mutex_unlock(&lock);
    if (rings) eventfd_write(bell, 1);
}

static void fail(struct order *order, int error) {
    order->error = error;
    engine_finish(order);
}

static void assign(struct worker *worker, struct order *order, enum lane lane) {
    worker->order = order;
    worker->lane = lane;
    worker->ticket = order->ticket;
    worker->since = nanos_on(CLOCK_MONOTONIC);
    worker->looks = 0;
    engine.running[lane]++;
}

static void count_source_call(int64_t began) {
    engine.answered = nanos_on(CLOCK_MONOTONIC);
    int64_t took = engine.answered - began;
    size_t bucket = 0;
    while (bucket < bound_count && bounds[bucket] < took) bucket++;
    engine.calls.counts[bucket]++;
    engine.calls.nanos += took;
}

void engine_count_source_call(int64_t began) {
    LOCKED;
    count_source_call(began);
}

static void end_step(struct worker *worker) {
    if (!worker->is_given_up) engine.running[worker->lane]--;
    worker->is_given_up = false;
    worker->order = NULL;
    if (is_on_source(worker->lane)) count_source_call(worker->since);
}

static enum lane take_step(struct order *order, enum lane lane) {
    if (lane != LANE_CHANGE || !journal_head) return order->kind->step(order);
    uint64_t changer = (uint64_t)getpid() << 32 | syscall(SYS_gettid);
    journal_put(CHANGER, changer, "", 0);
    enum lane next = order->kind->step(order);
    journal_drop(CHANGER, changer);
    return next;
}

static enum lane run_step(struct order *order, enum lane lane) {
    int error = identity_assume(is_on_source(lane) ? &order->who : &(struct identity){0});
    if (!error) return take_step(order, lane);
    order->error = error;
    return ORDER_DONE;
}

static void enlist(struct worker *helper) {
    LOCKED;
    helper->next = engine.helpers;
    engine.helpers = helper;
}

static void dismiss(struct worker *helper) {
    LOCKED;
    struct worker **at = &engine.helpers;
    while (*at != helper) at = &(*at)->next;
    *at = helper->next;
    count_source_call(helper->since);
}

/* As on a worker, no signal may interrupt it. */
void engine_step_here(struct order *order, enum lane lane) {
    struct worker helper = {.since = nanos_on(CLOCK_MONOTONIC)};
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    enlist(&helper);
    enum lane next = take_step(order, lane);
    dismiss(&helper);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (next == ORDER_DONE) engine_finish(order);
    else engine_submit(order, next);
}

static bool has_room(enum lane lane) {
    return engine.running[lane] < widths[lane] && !(lane == LANE_DISK && engine.is_off_disk);
}

/* Runs one step. Returns whether the worker has another. It is idle before Python hears that an
 * order is done, so that the next one starts no thread. */
static bool advance(struct worker *self) {
    struct order *order = self->order;
    enum lane lane = self->lane;
    enum lane next = run_step(order, lane);
    if (next == ORDER_DONE && !order->ticket) {
        engine_release(order); /* which may block */
        order = NULL;
    }
    pthread_mutex_lock(&lock);
    end_step(self);
    struct order *queued = has_room(lane) ? pop(&engine.waiting[lane]) : NULL;
    bool goes_on = next != ORDER_DONE && has_room(next) && !(queued && next == lane);
    if (goes_on) {
        assign(self, order, next);
    } else if (queued) {
        assign(self, queued, lane);
    } else {
        self->next_idle = engine.idle;
        engine.idle = self;
    }
    pthread_mutex_unlock(&lock);
    if (goes_on && queued) engine_submit(queued, lane);
    if (!goes_on && next != ORDER_DONE) engine_submit(order, next);
    if (next == ORDER_DONE && order) engine_finish(order);
    return goes_on || queued;
}

/* False if it was given an order meanwhile. */
static bool retire(struct worker *self) {
    LOCKED;
    if (self->order) return false;
    struct worker **at = &engine.idle;
    while (*at != self) at = &(*at)->next_idle;
    *at = self->next_idle;
    for (at = &engine.workers; *at != self;) at = &(*at)->next;
    *at = self->next;
    if (!engine.workers) memory_keep(false);
    return true;
}

static bool await_call(struct worker *self) {
    for (;;) {
        struct timespec limit = {nanos_on(CLOCK_REALTIME) / NANOS + IDLE_SECONDS, 0};
        if (!sem_timedwait(&self->called, &limit)) return true;
        if (errno == ETIMEDOUT && retire(self)) return false;
    }
}

static void *work(void *worker) {
    struct worker *self = worker;
    /* The thread that started this one may be bound to its caller's processor. */
    cpu_set_t processors;
    if (!sched_getaffinity(getpid(), sizeof processors, &processors))
        sched_setaffinity(0, sizeof processors, &processors);
    pthread_setname_np(pthread_self(), "cachefs-move");
    while (await_call(self))
        while (advance(self)) continue;
    identity_forget();
    sem_destroy(&self->called);
    free(self);
    return NULL;
}

/* A thread inherits the idle policy of fuse/affinity.c's follower, and only root could leave it. */
static struct worker *hire(void) {
    if (sched_getscheduler(0) != sched_getscheduler(getpid())) return NULL;
    struct worker *worker = calloc(1, sizeof *worker);
    if (!worker) return NULL;
    sem_init(&worker->called, 0, 0);
    pthread_attr_t how;
    pthread_attr_init(&how);
    pthread_attr_setdetachstate(&how, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&how, STACK_BYTES);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int error = pthread_create(&thread, &how, work, worker);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&how);
    if (error) {
        free(worker);
        return NULL;
    }
    worker->next = engine.workers;
    engine.workers = worker;
    memory_keep(true);
    return worker;
}

static struct worker *find_worker(void) {
    struct worker *worker = engine.idle;
    if (worker) engine.idle = worker->next_idle;
    return worker ? worker : hire();
}

void engine_submit(struct order *order, enum lane lane) {
    int error = 0;
    pthread_mutex_lock(&lock);
    struct worker *worker = has_room(lane) ? find_worker() : NULL;
    bool is_stranded = !worker && has_room(lane);
    if (worker) assign(worker, order, lane);
    else if (lane == LANE_DISK && engine.is_off_disk) error = DISK_HUNG;
    else if (is_stranded && !order->is_awaited) error = EAGAIN;
    else push(&engine.waiting[lane], order);
    if (is_stranded && !error) eventfd_write(engine.bell, 1);
    pthread_mutex_unlock(&lock);
    if (worker) sem_post(&worker->called);
    if (error) fail(order, error);
}

bool engine_start_stranded(void) {
    LOCKED;
    for (enum lane lane = 0; lane < LANES; lane++)
        while (engine.waiting[lane].first && has_room(lane)) {
            struct worker *worker = find_worker();
            if (!worker) return false;
            assign(worker, pop(&engine.waiting[lane]), lane);
            sem_post(&worker->called);
        }
    return true;
}

uint64_t engine_reserve(struct order *order) {
    order->ticket = ++last_ticket; /* the interpreter's lock guards it */
    order->is_awaited = true;
    return order->ticket;
}

uint64_t engine_submit_for_python(struct order *order, enum lane lane) {
    uint64_t ticket = engine_reserve(order);
    engine_submit(order, lane);
    return ticket;
}

/* A child has none of its parent's threads. */
static void start_anew(void) {
    pthread_mutex_init(&lock, NULL);
    memset(&engine, 0, sizeof engine);
    memory_start_anew();
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, start_anew); }

int engine_open(const double *latency_bounds, size_t count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    LOCKED;
    if (engine.is_open) return engine.bell;
    for (bound_count = 0; bound_count < count; bound_count++)
        bounds[bound_count] = latency_bounds[bound_count] * NANOS;
    int error = identity_note_own();
    engine.bell = error ? -1 : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    engine.is_open = engine.bell >= 0;
    return engine.bell;
}

struct order *engine_collect(void) {
    eventfd_t rings;
    eventfd_read(engine.bell, &rings);
    LOCKED;
    struct order *done = engine.done.first;
    engine.done.first = NULL;
    return done;
}

void engine_source_times(int64_t *oldest, int64_t *answered) {
    LOCKED;
    *oldest = 0;
    *answered = engine.answered;
    for (struct worker *worker = engine.workers; worker; worker = worker->next)
        if (worker->order && is_on_source(worker->lane) && (!*oldest || worker->since < *oldest))
            *oldest = worker->since;
    for (struct worker *helper = engine.helpers; helper; helper = helper->next)
        if (!*oldest || helper->since < *oldest) *oldest = helper->since;
}

struct source_calls engine_take_source_calls(void) {
    LOCKED;
    struct source_calls calls = engine.calls;
    engine.calls = (struct source_calls){0};
    return calls;
}

static bool is_on_disk(const struct worker *worker) {
    return worker->order && worker->lane == LANE_DISK && !worker->is_given_up;
}

void engine_give_up_on_disk(void) {
    LOCKED;
    for (struct worker *worker = engine.workers; worker; worker = worker->next)
        if (is_on_disk(worker)) worker->is_given_up = true;
    engine.running[LANE_DISK] = 0;
}

unsigned engine_disk_age(void) {
    LOCKED;
    unsigned oldest = 0;
    for (struct worker *worker = engine.workers; worker; worker = worker->next) {
        if (!is_on_disk(worker)) continue;
        if (worker->looks > oldest) oldest = worker->looks;
        worker->looks++;
    }
    return oldest;
}

void engine_keep_off_disk(bool off, void (*visit)(void *, uint64_t), void *context) {
    struct queue refused = {0};
    pthread_mutex_lock(&lock);
    engine.is_off_disk = off;
    if (off) {
        refused = engine.waiting[LANE_DISK];
        engine.waiting[LANE_DISK].first = NULL;
    }
    for (struct worker *worker = engine.workers; off && worker; worker = worker->next)
        if (is_on_disk(worker) && worker->ticket)
            visit(context, worker->ticket);
    pthread_mutex_unlock(&lock);
    for (struct order *order; (order = pop(&refused));) fail(order, DISK_HUNG);
}
