/* The access cache of a shared mount. */
#pragma once
#include "../engine/engine.h"

/* An identity is a number from 1 to MAX_IDENTITIES, as in native/index.py. Times are seconds on the
 * monotonic clock. */
#define MAX_IDENTITIES 32

/* Who may read one version of a file: a bit for each identity, and who was added `last`. It is part
 * of a delegation, and that table's lock guards it. */
struct readers { uint32_t identities, era, version, last; double until; };

/* What the source allows an identity now. It is void if rights have changed since its `era`. */
struct right { unsigned identity; uint32_t era; double until; };

void access_require_checks(void);
bool access_is_checked(void);
void access_clear(void);

struct right access_right(unsigned identity, double until);
bool access_holds(struct right);

/* It takes the groups. The number must not have been in use since the last `access_clear`. */
void identity_define(unsigned identity, struct identity);
bool identity_of(unsigned identity, struct identity *); /* the caller frees the groups */

void caller_bind(uint32_t thread, uint32_t uid, uint32_t gid, unsigned identity, double until);
unsigned caller_identity(const struct fuse_in_header *); /* 0: not known */

void allow_to_enter(struct right, uint64_t folder);
bool may_enter(unsigned identity, uint64_t folder);

void readers_note_version(struct readers *, const struct attributes *);
/* With attributes, only if they are of the readers' version. */
void readers_add(struct readers *, struct right, const struct attributes *);
bool readers_last(const struct readers *, struct identity *); /* the caller frees the groups */
bool readers_have(const struct readers *, unsigned identity);
