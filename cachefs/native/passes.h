#pragma once
#include "common.h"

/* An identity is a number from 1 to MAX_IDENTITIES, as in cache/grants.py. Times are seconds on the
 * monotonic clock. */
#define MAX_IDENTITIES 32

/* Who may read one version of a file: a bit for each identity. Its owner locks it. */
struct readers { uint32_t identities, era; double until; };

void passes_require(void);
bool passes_are_required(void);
void passes_clear(void);

void caller_bind(uint32_t thread, uint32_t uid, uint32_t gid, unsigned identity, double until);
unsigned caller_identity(const struct fuse_in_header *); /* 0: not known */

void pass_to_enter(unsigned identity, uint64_t folder, const void *attributes, double until);
bool may_enter(unsigned identity, uint64_t folder, struct attributes *);

void readers_add(struct readers *, unsigned identity, double until);
bool readers_have(const struct readers *, unsigned identity);
