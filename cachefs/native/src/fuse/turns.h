/* Which threads listen to /dev/fuse. */
#pragma once
#include "../engine/engine.h"

/* A thread awaits its turn before it reads a request, and steps aside before it does anything that
 * may take long. */
void turn_await(int device, const struct fuse_in_header *hit); /* its last request, or NULL */
void turn_step_aside(void);
/* The same for a wait that may never end. False if too few would be left, or this is no listener. */
bool turn_begin_wait(void);
void turn_end_wait(void);
/* Submits an order on the source, or takes its first step if this thread may wait. Waking a worker
 * for each of a small file's requests would add a quarter to its time on a fast NAS. */
void turn_submit(struct order *, enum lane);
void turn_change_source(struct order *); /* the same in LANE_CHANGE */
void turn_call(void); /* one more listener; this takes no lock */
void turns_start(int usable_processors, int may_wait); /* so many threads, for the source */
void turns_stop(void);
