/* Which threads listen to /dev/fuse. */
#pragma once
#include "../common.h"

/* A thread awaits its turn before it reads a request, and steps aside before it does anything that
 * may take long. */
void turn_await(int device, const struct fuse_in_header *hit); /* its last request, or NULL */
void turn_step_aside(void);
void turn_call(void); /* one more listener; this takes no lock */
void turns_start(int usable_processors);
void turns_stop(void);
