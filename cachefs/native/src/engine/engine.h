/* Workers that carry out orders, without the interpreter's lock.
 *
 * An order is a series of steps, and each step runs in a lane. A lane limits how many workers may
 * wait for one thing, so that a hung source or cache disk holds up nothing else. A worker takes an
 * order from lane to lane itself while there is room, so the bytes stay in its processor's cache.
 */
#pragma once
#include "../common.h"

#include <sys/types.h>

#include "memory.h"

/* As in source/link.py, the first three have the order's identity and count as calls on the
 * source. A step in LANE_CHANGE may change it: the next daemon waits for that step to be gone. */
enum lane { LANE_ASK, LANE_FETCH, LANE_CHANGE, LANE_DISK, LANES, ORDER_DONE = LANES };

#define DISK_HUNG (-1) /* as an order's error: it was kept off the cache disk */

/* Whose rights a call on the source has. Zeroed, it is the daemon. It owns `groups`. */
struct identity { bool is_set; uid_t uid; gid_t gid; size_t count; gid_t *groups; };

struct order;
struct order_kind {
    /* On a worker. Returns the lane of the next step, or ORDER_DONE. */
    enum lane (*step)(struct order *);
    /* With the interpreter's lock, unless the order failed: a new reference to what Python gets.
     * Without this function Python gets None. */
    struct _object *(*report)(struct order *);
    /* The last call, also if a step could not run: then `error` says why. It frees the order, and
     * must not block if Python submitted that. It has the interpreter's lock only in that case. */
    void (*release)(struct order *);
};

/* The first member of each kind's own struct. Its submitter zeroes it and sets `kind` and `who`.
 * From then on it belongs to the engine, which lends it to one step at a time and frees `who`. */
struct order {
    const struct order_kind *kind;
    struct identity who;
    int error;       /* an errno that a step sets, which Python gets as an OSError */
    uint64_t ticket; /* by which Python knows it; 0 if C submitted it */
    bool is_awaited; /* by Python. It waits if no thread can be started, and any other fails */
    struct order *next;
};

/* Any thread may submit. Neither call blocks or fails, but `release` may run before it returns. */
void engine_submit(struct order *, enum lane);
uint64_t engine_submit_for_python(struct order *, enum lane); /* returns the ticket */
/* For an order with no steps: Python gets its ticket now, and any thread may finish it later. */
uint64_t engine_reserve(struct order *);
void engine_finish(struct order *);
/* The caller takes its first step, on the source, in place of a worker. It has no identity. */
void engine_step_here(struct order *, enum lane);
/* For one that a thread made by itself, which has just ended. It began on the monotonic clock. */
void engine_count_source_call(int64_t began);

bool identity_copy(struct identity *to, const struct identity *from); /* false: out of memory */

/* The rest is for methods.c. */
#define MAX_BOUNDS 31
#define MAX_ON_DISK 16
struct source_calls { uint64_t counts[MAX_BOUNDS + 1]; int64_t nanos; };

/* Returns an eventfd that is readable once an order is done or stranded, or -1. */
int engine_open(const double *latency_bounds, size_t count);
/* Those that wait because no thread could be started. Returns whether all have one now. */
bool engine_start_stranded(void);
struct order *engine_collect(void); /* a list, oldest first */
void engine_release(struct order *);
/* On the monotonic clock: when the oldest call on the source began, and when the last ended. */
void engine_source_times(int64_t *oldest, int64_t *answered);
struct source_calls engine_take_source_calls(void);
unsigned engine_disk_age(void);
/* The steps that are on the disk now no longer count, as a hang or against the lane's width. */
void engine_give_up_on_disk(void);
/* Visits the ticket of each order that is left waiting for the disk. */
void engine_keep_off_disk(bool off, void (*visit)(void *, uint64_t), void *);
