/* Starting and stopping the threads, and sending requests on to Python. */
#pragma once
#include "../common.h"

/* `extras` takes the requests that pyfuse3 has no handler for. `ended` is an eventfd. */
int relay_start(int device, int pyfuse3, int extras, int ended, int processors);
void relay_stop(void);
bool relay_again(uint64_t unique); /* one that the last daemon left. False: out of memory */
void relay_ring_at_request(int event); /* once; the eventfd must stay open */
int relay_failure(void); /* the errno that ended the threads; 0 for an unmount */
void relay(struct fuse_in_header *);
/* Sends `extras` this token, behind every request that the kernel has handed out so far. */
bool relay_barrier(uint64_t token);
