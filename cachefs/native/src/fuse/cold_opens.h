/* The opens of files that may not be cached. Python takes them in batches, past pyfuse3. */
#pragma once
#include "../common.h"

#define MAX_COLD_OPENS 256
#define OPEN_LOG 4096

struct cold_open { uint64_t unique, node; uint32_t pid, uid, gid; };

void cold_opens_attach(int device);
/* Returns an eventfd that is readable while there are opens to take, or -1. */
int cold_opens_start(void);
/* For each request, before it is served. True if it was a read of a file that is on its way. */
bool cold_opens_serve(const struct fuse_in_header *);
/* For each request that was not served. False if it must be relayed. */
bool cold_opens_offer(const struct fuse_in_header *);

size_t cold_opens_take(struct cold_open[MAX_COLD_OPENS]);
/* Answers it if its file has been delegated meanwhile, and else relays it. */
void cold_open_send_on(uint64_t unique);

/* A log of the nodes that were opened, which tells Python which of its guesses were right. It
 * keeps the latest. */
void open_log_keep(bool);
size_t open_log_take(uint64_t nodes[OPEN_LOG]);
