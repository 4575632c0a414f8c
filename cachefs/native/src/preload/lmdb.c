#include "lmdb.h"

#define SUFFIX "-lock"

/* The same names as in quirks/formats.py. `path` is left as it was. */
uint64_t database_of(char path[PATH_BYTES], int flags) {
    if ((flags & (O_ACCMODE | O_TRUNC | O_EXCL | O_APPEND)) != O_RDWR) return 0;
    char *name = strrchr(path, '/') + 1, *suffix = strrchr(name, *SUFFIX);
    struct identity found;
    bool is_found = false;
    if (!strcmp(name, "lock.mdb")) {
        memcpy(name, "data", 4);
        is_found = identify_at(AT_FDCWD, path, 0, &found);
        memcpy(name, "lock", 4);
    } else if (suffix && !strcmp(suffix, SUFFIX)) {
        *suffix = 0;
        is_found = identify_at(AT_FDCWD, path, 0, &found);
        *suffix = *SUFFIX;
    }
    return is_found && S_ISREG(found.mode) ? found.ino : 0;
}

/* Each user of a database holds the first byte of its lock file. */
bool lock_file_suits_mount(struct view *view, int fd, uint64_t database) {
    struct finding found;
    enum route route = route_of(view, database);
    if (route == WRITES_SOURCE) return false;
    if (!route && !find_by_inode(view, database, is_held, NULL, &found)) return false;
    struct flock user = {.l_type = F_WRLCK, .l_len = 1};
    return !SYS(fcntl, fd, F_OFD_GETLK, &user) && user.l_type == F_UNLCK;
}

/* The mark takes a writer, which opens its database next, the same way. */
void join_lock_file(struct view *view, uint64_t database, bool is_on_mount) {
    claim_route(view, database, is_on_mount ? READS_MOUNT : WRITES_SOURCE);
    if (!is_on_mount) put_back_all(database);
}
