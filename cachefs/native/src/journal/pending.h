/* The records of unanswered requests and open handles. */
#pragma once
#include "../common.h"

/* Before a request leaves its thread's buffer. False: out of memory. */
bool pending_begin(const struct fuse_in_header *);
const struct fuse_in_header *pending_request(uint64_t unique);
/* These bracket the reply to such a request. */
void pending_answer(const struct fuse_in_header *);
void pending_end(uint64_t unique);
/* Makes records of what the last daemon's threads had in hand. */
bool pending_collect(void);
/* Before an append that Python does not see. */
void pending_append(uint64_t unique, uint64_t size_before);
/* The same for a create, at this time on the server's clock. False: out of memory. */
bool pending_create(uint64_t unique, double began);
void pending_undo(uint64_t unique); /* that change was not made after all */

/* Before the reply that gives the kernel a handle, and at the request that ends it. */
void handle_opened(const struct fuse_in_header *, uint64_t node, uint64_t fh);
void handle_released(const struct fuse_in_header *);
