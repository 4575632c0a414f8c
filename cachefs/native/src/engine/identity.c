/* A worker keeps an identity until it needs another, since a change takes four system calls. */
#include "identity.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct identity own;
/* Not set: unknown. A new thread has the rights of whichever thread started it. */
static _Thread_local struct identity current;

bool identity_copy(struct identity *to, const struct identity *from) {
    *to = *from;
    to->groups = from->count ? malloc(from->count * sizeof(gid_t)) : NULL;
    if (to->groups) memcpy(to->groups, from->groups, from->count * sizeof(gid_t));
    return to->groups || !from->count;
}

static int read_current(struct identity *into) {
    int count = getgroups(0, NULL);
    free(into->groups);
    *into = (struct identity){.uid = geteuid(), .gid = getegid()};
    into->groups = count < 0 ? NULL : calloc(count + 1, sizeof(gid_t));
    if (!into->groups || getgroups(count, into->groups) < 0) return errno;
    into->count = count;
    into->is_set = true;
    return 0;
}

int identity_note_own(void) { return read_current(&own); }

static bool are_same(const struct identity *one, const struct identity *other) {
    return one->uid == other->uid && one->gid == other->gid && one->count == other->count &&
           (!one->count || !memcmp(one->groups, other->groups, one->count * sizeof(gid_t)));
}

void identity_forget(void) {
    free(current.groups);
    current = (struct identity){0};
}

/* glibc's wrappers would change every thread. */
int identity_assume(const struct identity *who) {
    if (!who->is_set) who = &own;
    int error = current.is_set ? 0 : read_current(&current);
    if (error || are_same(who, &current)) return error;
    identity_forget();
    if (syscall(SYS_setresuid, -1L, 0L, -1L)) return errno;
    if (syscall(SYS_setgroups, who->count, who->groups)) return errno;
    if (syscall(SYS_setresgid, -1L, (long)who->gid, -1L)) return errno;
    if (syscall(SYS_setresuid, -1L, (long)who->uid, -1L)) return errno;
    if (!identity_copy(&current, who)) identity_forget();
    return 0;
}
