/* A file is known by its inode here, since a daemon may also trim a cache that is not its own. */
#include "seals.h"

#include <errno.h>

#define LEAD_NANOS 10000000
#define TRIES 6 /* the last one's lead suits a disk that keeps whole seconds */
#define STRIPES 64

/* `lock` guards `changes`, and keeps a look at a seal apart from its renewal. */
static struct stripe { pthread_mutex_t lock; struct change *changes; } stripes[STRIPES] = {
    [0 ... STRIPES - 1] = {.lock = PTHREAD_MUTEX_INITIALIZER}};

static int64_t nanos_of(struct timespec time) { return time.tv_sec * (uint64_t)NANOS + time.tv_nsec; }

bool is_sealed(const struct stat *stat) {
    struct timespec mtime = stat->st_mtim;
    struct timespec ctime = stat->st_ctim;
    return mtime.tv_sec == ctime.tv_sec ? mtime.tv_nsec > ctime.tv_nsec : mtime.tv_sec > ctime.tv_sec;
}

int seal(int fd) {
    int64_t earliest = 0;
    for (int attempt = 0; attempt < TRIES; attempt++) {
        int64_t now = nanos_on(CLOCK_REALTIME);
        int64_t ahead = (now > earliest ? now : earliest) + ((int64_t)LEAD_NANOS << 2 * attempt);
        struct timespec times[] = {{now / NANOS, now % NANOS}, {ahead / NANOS, ahead % NANOS}};
        struct stat stat;
        if (futimens(fd, times) || fstat(fd, &stat)) return errno;
        if (is_sealed(&stat)) return 0;
        earliest = nanos_of(stat.st_ctim);
    }
    return EIO;
}

static struct stripe *enter(ino_t inode) {
    struct stripe *stripe = &stripes[spread(inode) % STRIPES];
    pthread_mutex_lock(&stripe->lock);
    return stripe;
}

static bool is_changing(const struct stripe *stripe, dev_t device, ino_t inode) {
    for (struct change *change = stripe->changes; change; change = change->next)
        if (change->inode == inode && change->device == device) return true;
    return false;
}

/* A change of ours may have ended since `stat` was taken. */
static int check_again(const struct stripe *stripe, int fd, struct stat *stat) {
    if (is_changing(stripe, stat->st_dev, stat->st_ino)) return 0;
    if (fstat(fd, stat)) return errno;
    return is_sealed(stat) ? 0 : EBADMSG;
}

int seal_check(int fd) {
    struct stat stat;
    if (fstat(fd, &stat)) return errno;
    if (is_sealed(&stat)) return 0;
    struct stripe *stripe = enter(stat.st_ino);
    int error = check_again(stripe, fd, &stat);
    pthread_mutex_unlock(&stripe->lock);
    return error;
}

int seal_begin_change(struct change *change, int fd) {
    struct stat stat;
    *change = (struct change){.fd = fd};
    if (fstat(fd, &stat)) return errno;
    change->device = stat.st_dev;
    change->inode = stat.st_ino;
    struct stripe *stripe = enter(change->inode);
    int error = is_sealed(&stat) ? 0 : check_again(stripe, fd, &stat);
    change->was_sealed = !error;
    if (change->was_sealed) {
        change->next = stripe->changes;
        stripe->changes = change;
    }
    pthread_mutex_unlock(&stripe->lock);
    return error == EBADMSG ? 0 : error;
}

int seal_end_change(struct change *change) {
    if (!change->was_sealed) return 0;
    struct stripe *stripe = enter(change->inode);
    struct change **at = &stripe->changes;
    while (*at != change) at = &(*at)->next;
    *at = change->next;
    change->was_sealed = false;
    int error = is_changing(stripe, change->device, change->inode) ? 0 : seal(change->fd);
    pthread_mutex_unlock(&stripe->lock);
    return error;
}
