/* Appends that go from /dev/fuse straight to the source. */
#pragma once
#include "../common.h"

#include <sys/types.h>

#define MAX_STREAKS 8
#define MAX_STREAK_WRITES 4096

/* A write as Python gets it. `flags` are those of the caller's file, with O_SYNC for this call.
 * The receiver frees `data`. */
struct payload { char *data; uint64_t unique; uint32_t size, flags; bool from_mapping; };

struct streak_terms {
    uint64_t fh, end; /* it takes the write of this handle that starts at `end` */
    uint32_t flags;
    size_t most_bytes;
    double seconds, idle_seconds;
};

void streaks_attach(int device);
int streak_begin(struct streak_terms); /* its number, or -1 if all are in use */
/* Returns whether a streak has taken the write, and with it the payload and the duty to reply. */
bool streak_offer(const struct fuse_write_in *, struct payload);
/* Blocks until it takes no more. Returns -errno, or the length of an append that landed elsewhere,
 * or 0. In the first two cases that write's reply is left to `streak_finish`. */
ssize_t streak_serve(int number, int fd);
void streak_stop(int number);
uint64_t streak_end(int number);
/* After `streak_serve`: the writes that it answered. Their data is the caller's. */
size_t streak_take(int number, struct payload **written);
/* Frees its number. A write that still waits gets `error`, unless the source has taken it. */
void streak_finish(int number, int error);
