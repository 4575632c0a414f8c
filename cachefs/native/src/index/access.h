/* The access cache of a shared mount. */
#pragma once
#include "../common.h"

/* An identity is a number from 1 to MAX_IDENTITIES, as in native/index.py. Times are seconds on the
 * monotonic clock. */
#define MAX_IDENTITIES 32

/* Who may read one version of a file: a bit for each identity. It is part of a delegation, and
 * that table's lock guards it. */
struct readers { uint32_t identities, era; double until; uint64_t version; };

void access_require_checks(void);
bool access_is_checked(void);
void access_clear(void);

void caller_bind(uint32_t thread, uint32_t uid, uint32_t gid, unsigned identity, double until);
unsigned caller_identity(const struct fuse_in_header *); /* 0: not known */

void allow_to_enter(unsigned identity, uint64_t folder, double until);
bool may_enter(unsigned identity, uint64_t folder);

void readers_note_version(struct readers *, const struct attributes *);
void readers_add(struct readers *, unsigned identity, double until);
bool readers_have(const struct readers *, unsigned identity);
