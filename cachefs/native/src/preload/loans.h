/* A loan is a descriptor that was diverted: to a cache file, or to the mount.
 *
 * It is known by what it is, and never by its number, so it may be duplicated, inherited or sent.
 */
#pragma once
#include "views.h"

/* F_SETSIG labels an open file, and means nothing for a regular file that has no lease. */
enum label { UNLABELLED, SHARES_LOCK = 60, ON_MOUNT, SHARES_LOCK_ON_MOUNT, LOCKED_ON_MOUNT };

struct loan {
    struct finding found; /* only its `view`, for a descriptor on the mount */
    int fd;
    uint64_t ino; /* the source's */
    bool is_cache_file;
};

/* Whether a device has any loans. It makes no system call. */
bool may_be_loan(uint64_t device);
bool find_loan_as(int fd, struct identity, struct loan *);
bool find_loan(int fd, struct loan *);
/* The same for a name such as /proc/self/fd/3. Gives the real file's path. */
bool find_loan_behind(const char *name, char path[PATH_BYTES]);
void note_lent(const struct finding *, const struct stat *cache_file);
void note_opened(int fd);
/* What was learnt of a descriptor's number no longer holds. */
void forget_use(int fd);
/* The library has read its file for the daemon, and the program has not yet. */
void note_spooled(int fd);
bool was_spooled(int fd);
/* A process's fcntl locks on an inode end with the descriptor that took them, at the latest. */
enum locking { NEVER_LOCKED, HAS_LOCKED, HOLDS_LOCK };
void note_range_lock(int fd);
void note_range_unlock(int fd); /* of the whole file */
bool has_open_locker(uint64_t ino, uint64_t device, enum locking least);
#define ANY_DEVICE 0

/* The path at which its real file is now. Returns 0 or a negative errno. */
int real_path(const struct loan *, char path[PATH_BYTES]);
/* Makes it, and this process's duplicates of it, a descriptor of the real file. */
int put_back(const struct loan *);
/* The same, unless the source no longer has its bytes. */
void put_back_if_unchanged(const struct loan *);
/* That for each of this process's loans of an inode. */
void put_back_all(uint64_t ino);
bool is_lent(const struct finding *, const void *unused);
bool is_held(const struct finding *, const void *unused);
bool starts_as(int fd, const char *magic);

/* The source's attributes, in place of those of the descriptor. Returns 0 or a negative errno. */
int describe(const struct loan *, struct stat *);
void describe_facts(const struct finding *, struct stat *);

/* A reader has met the end of a file, or asks where that is. Returns 1 if it should try again, 0 if
 * the end is true, and a negative errno if nobody can tell. */
int follow_at_end(int fd);
void note_progress(int fd);

static inline uint32_t count_alerts(void) {
    uint32_t alerts = 0;
    EACH_VIEW(view) alerts += view->header->alerts;
    return alerts;
}

void heed_alerts(int fd, uint32_t alerts);
/* Before any use of a descriptor, which a writer in the job may have made out of date. Only its
 * user may swap it: at any other time another thread could close it, and reuse its number. */
static inline void catch_up(int fd) {
    uint32_t alerts = count_alerts();
    if (alerts) heed_alerts(fd, alerts);
}
