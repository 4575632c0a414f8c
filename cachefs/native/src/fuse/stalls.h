/* Noticing a cache disk that hangs, and taking requests from the threads that wait for it. */
#pragma once
#include "../common.h"

#define MAX_READERS 33

/* Lets the calling thread use the cache disk. */
void stalls_enrol(void);
bool disk_is_usable(void);
/* These bracket each use of the cache disk. The request may be NULL. */
bool disk_begin(struct fuse_in_header *request); /* false: keep off the disk */
bool disk_end(void);                             /* false: Python has taken the request over */

/* The age, in calls of this function, of the oldest use that is still under way. */
unsigned stalls_age(void);
/* Keeps all threads off the disk, and takes the requests of those that are stuck on it. */
void stalls_suspend(void (*hand_over)(struct fuse_in_header *));
void stalls_resume(void);
void stalls_await_suspension(void);
