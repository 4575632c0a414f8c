/* Files that a worker makes on the source as soon as the kernel asks, while Python allows it. */
#pragma once
#include "../index/nodes.h"

/* What became of one. With no error its receiver owns `fd`. */
struct creation {
    uint64_t unique, folder;
    const char *name;
    uint32_t flags;
    int error, fd;
    struct attributes attributes;
    double seconds;
};

void creates_attach(int device);
/* For each request that was not served. False if it must be relayed. */
bool creates_offer(const struct fuse_in_header *);

/* The rest is for Python. Returns an eventfd that is readable while there are some to take, or -1. */
int creates_start(void);
/* For so long from now, on the device with this number, whose server's clock is `ahead` of ours.
 * Returns how many are begun and not taken. */
unsigned creates_allow(double seconds, uint16_t number, double ahead);
void creates_take(void (*visit)(void *, const struct creation *), void *);
void creates_answer(uint64_t unique, const struct answer *, uint64_t fh, bool is_direct);
void creates_fail(uint64_t unique, int error);
