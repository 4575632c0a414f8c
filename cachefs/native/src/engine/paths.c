/* Reaching and examining files on the source. */
#include "paths.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

/* Headers older than Linux 5.6 lack these. */
#define OPENAT2 437
#define NO_SYMLINKS_BENEATH (0x04 | 0x08)
struct how_to_open { uint64_t flags, mode, resolve; };

static int open_by_steps(int folder, const char *path, int flags) {
    char name[NAME_MAX + 1];
    for (int at = folder;;) {
        size_t length = strcspn(path, "/");
        int fd = -1;
        int how = path[length] ? O_PATH | O_DIRECTORY | O_CLOEXEC : flags;
        if (length <= NAME_MAX) {
            memcpy(name, path, length);
            name[length] = 0;
            if (strcmp(name, "..")) fd = openat(at, name, how | O_NOFOLLOW);
        }
        if (at != folder) close(at);
        if (fd < 0 || !path[length]) return fd;
        at = fd;
        path += length + 1;
    }
}

/* Old kernels answer ENOSYS, and old container profiles EPERM. */
int open_beneath(int folder, const char *path, int flags) {
    struct how_to_open how = {.flags = flags, .resolve = NO_SYMLINKS_BENEATH};
    int fd = syscall(OPENAT2, folder, path, &how, sizeof how);
    return fd < 0 && (errno == ENOSYS || errno == EPERM) ? open_by_steps(folder, path, flags) : fd;
}

static int64_t to_nanos(struct statx_timestamp time, bool *fits) {
    int64_t nanos;
    if (!__builtin_mul_overflow(time.tv_sec, NANOS, &nanos) &&
        !__builtin_add_overflow(nanos, time.tv_nsec, &nanos))
        return nanos;
    *fits = false;
    return time.tv_sec < 0 ? -INT64_MAX : INT64_MAX;
}

bool take_attributes(const struct statx *s, uint16_t number, struct attributes *found) {
    bool fits = true;
    *found = (struct attributes){
        s->stx_ino, s->stx_size, to_nanos(s->stx_mtime, &fits), to_nanos(s->stx_ctime, &fits),
        number, s->stx_mode, s->stx_nlink, s->stx_uid, s->stx_gid,
        makedev(s->stx_rdev_major, s->stx_rdev_minor), s->stx_blocks, to_nanos(s->stx_atime, &fits),
        s->stx_mask & STATX_BTIME ? to_nanos(s->stx_btime, &fits) : 0};
    return fits;
}

int examine(int folder, const char *name, int freshness, uint64_t device, uint16_t number,
            struct attributes *found) {
    struct statx s;
    int flags = AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW | AT_NO_AUTOMOUNT | freshness;
    if (statx(folder, name, flags, STATX_BASIC_STATS | STATX_BTIME, &s)) return errno;
    if (s.stx_attributes & STATX_ATTR_AUTOMOUNT) return EXDEV;
    if (makedev(s.stx_dev_major, s.stx_dev_minor) != device) return EXDEV;
    return take_attributes(&s, number, found) ? 0 : EXDEV;
}
