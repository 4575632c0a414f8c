/* On a shared mount: who each calling thread is, and which folders and files the source has opened
 * to whom. These are caches. What they lose only sends a request to Python. */
#include "access.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "../engine/hash.h"

#define CALLERS 4096
#define PASSES 16384
#define PROBES 8
#define NUMBER_BITS 8

/* `lock` guards these tables. Python writes them, and a probe may add a pass. */
static struct {
    struct identity who;
    uint32_t serial; /* its number, and above that how often the number was defined */
} identities[MAX_IDENTITIES + 1];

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

struct right access_right(unsigned identity, double until) {
    return (struct right){identity, era, until};
}

bool access_holds(struct right right) { return right.era == era; }

void identity_define(unsigned identity, struct identity who) {
    LOCKED;
    free(identities[identity].who.groups);
    identities[identity].who = who;
    identities[identity].serial = (identities[identity].serial | identity) + (1 << NUMBER_BITS);
}

bool identity_of(unsigned identity, struct identity *who) {
    LOCKED;
    return identities[identity].who.is_set && identity_copy(who, &identities[identity].who);
}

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

void allow_to_enter(struct right right, uint64_t folder) {
    LOCKED;
    *place_for(right.identity, folder) =
        (struct pass){folder, right.identity, right.era, right.until};
}

bool may_enter(unsigned identity, uint64_t folder) {
    LOCKED;
    const struct pass *pass = place_for(identity, folder);
    if (pass->folder != folder || pass->identity != identity) return false;
    return holds(pass->era, pass->until);
}

static uint32_t version_of(const struct attributes *attributes) {
    return hash_of(attributes, offsetof(struct attributes, blocks));
}

void readers_note_version(struct readers *readers, const struct attributes *attributes) {
    if (version_of(attributes) != readers->version) readers->identities = 0;
    readers->version = version_of(attributes);
}

/* One deadline stands for all of a file's readers, so it is the earliest of theirs. */
void readers_add(struct readers *readers, struct right right, const struct attributes *attributes) {
    if (!access_holds(right) || (attributes && version_of(attributes) != readers->version)) return;
    if (!readers->identities || !holds(readers->era, readers->until))
        *readers = (struct readers){0, right.era, readers->version, 0, right.until};
    if (right.until < readers->until) readers->until = right.until;
    readers->identities |= 1u << (right.identity - 1);
    LOCKED;
    readers->last = identities[right.identity].serial;
}

bool readers_last(const struct readers *readers, struct identity *who) {
    unsigned identity = readers->last % (1 << NUMBER_BITS);
    LOCKED;
    return identity && identities[identity].serial == readers->last &&
           identity_copy(who, &identities[identity].who);
}

bool readers_have(const struct readers *readers, unsigned identity) {
    return readers->identities >> (identity - 1) & 1 && holds(readers->era, readers->until);
}
