/* On a shared mount: who each calling thread is, and which folders and files the source has opened
 * to whom. These are caches. What they lose only sends a request to Python. */
#include "access.h"

#include <stdatomic.h>

#include "../engine/hash.h"

#define CALLERS 4096
#define PASSES 16384
#define PROBES 8

/* Python writes both tables, and the threads read them. `lock` guards them. */
static struct caller {
    uint32_t thread, uid, gid, identity, era;
    double until;
} callers[CALLERS];

static struct pass {
    uint64_t folder;
    uint32_t identity, era;
    double until;
} passes[PASSES];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool required; /* set before the threads start */
static _Atomic uint32_t era; /* what was given in an earlier one is void */

static bool holds(uint32_t given_in, double until) {
    return given_in == era && until > nanos_on(CLOCK_MONOTONIC) * 1e-9;
}

static double end_of(const struct pass *pass) { return pass->era == era ? pass->until : 0; }

/* This pass, or else the one nearby that ends first. */
static struct pass *place_for(unsigned identity, uint64_t folder) {
    struct pass *oldest = NULL;
    for (size_t i = 0, start = spread(folder * MAX_IDENTITIES + identity); i < PROBES; i++) {
        struct pass *pass = &passes[(start + i) % PASSES];
        if (pass->folder == folder && pass->identity == identity) return pass;
        if (!oldest || end_of(pass) < end_of(oldest)) oldest = pass;
    }
    return oldest;
}

void access_require_checks(void) { required = true; }

bool access_is_checked(void) { return required; }

void access_clear(void) { era++; }

void caller_bind(uint32_t thread, uint32_t uid, uint32_t gid, unsigned identity, double until) {
    LOCKED;
    callers[thread % CALLERS] = (struct caller){thread, uid, gid, identity, era, until};
}

unsigned caller_identity(const struct fuse_in_header *in) {
    LOCKED;
    const struct caller *caller = &callers[in->pid % CALLERS];
    bool same = caller->thread == in->pid && caller->uid == in->uid && caller->gid == in->gid;
    return same && holds(caller->era, caller->until) ? caller->identity : 0;
}

void allow_to_enter(unsigned identity, uint64_t folder, double until) {
    LOCKED;
    *place_for(identity, folder) = (struct pass){folder, identity, era, until};
}

bool may_enter(unsigned identity, uint64_t folder) {
    LOCKED;
    const struct pass *pass = place_for(identity, folder);
    if (pass->folder != folder || pass->identity != identity) return false;
    return holds(pass->era, pass->until);
}

void readers_note_version(struct readers *readers, const struct attributes *attributes) {
    uint64_t version = hash_of(attributes, offsetof(struct attributes, blocks));
    if (version != readers->version) *readers = (struct readers){.version = version};
}

/* One deadline stands for all of a file's readers, so it is the earliest of theirs. */
void readers_add(struct readers *readers, unsigned identity, double until) {
    if (!readers->identities || !holds(readers->era, readers->until))
        *readers = (struct readers){0, era, until, readers->version};
    if (until < readers->until) readers->until = until;
    readers->identities |= 1u << (identity - 1);
}

bool readers_have(const struct readers *readers, unsigned identity) {
    return readers->identities >> (identity - 1) & 1 && holds(readers->era, readers->until);
}
