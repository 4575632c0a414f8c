/* Listing, reading and writing many small files. In Python, handing the interpreter's lock around
 * at each of these system calls costs several times what the calls do. */
#include "batch.h"

#include <dirent.h>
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

#define SEAL_LEAD_NANOS 10000000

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

/* As in syscalls.py. Old kernels answer ENOSYS, and old container profiles EPERM. */
static int open_beneath(int folder, const char *path, int flags) {
    struct how_to_open how = {.flags = flags, .resolve = NO_SYMLINKS_BENEATH};
    int fd = syscall(OPENAT2, folder, path, &how, sizeof how);
    return fd < 0 && (errno == ENOSYS || errno == EPERM) ? open_by_steps(folder, path, flags) : fd;
}

static int64_t nanos(struct statx_timestamp time) {
    return (uint64_t)time.tv_sec * NANOS + time.tv_nsec;
}

/* Fills in the stamps that the file has after the read. Python retries a failure, and reports it.
 * With a size of 0 it only shows that the file opens, whatever its size. */
void batch_read(int folder, struct whole_file *file) {
    struct statx found;
    int fd = open_beneath(folder, file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0) return;
    int sync = file->size ? AT_STATX_FORCE_SYNC : AT_STATX_DONT_SYNC;
    file->done = pread(fd, file->data, file->size, 0) == (ssize_t)file->size &&
                 !statx(fd, "", AT_EMPTY_PATH | sync, STATX_BASIC_STATS, &found) &&
                 S_ISREG(found.stx_mode) && (!file->size || found.stx_size == file->size);
    if (file->done) {
        file->ino = found.stx_ino;
        file->mtime = nanos(found.stx_mtime);
        file->ctime = nanos(found.stx_ctime);
    }
    close(fd);
}

/* See cache/seals.py. If this comes too late, the file is hashed before its first use. */
static bool seal(int fd) {
    int64_t ahead = nanos_on(CLOCK_REALTIME) + SEAL_LEAD_NANOS;
    struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, {ahead / NANOS, ahead % NANOS}};
    return !futimens(fd, times);
}

void batch_write(int folder, struct whole_file *file) {
    int fd = openat(folder, file->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0) return;
    file->done = write(fd, file->data, file->size) == (ssize_t)file->size && seal(fd);
    file->done &= !close(fd);
}

static bool to_nanos(struct statx_timestamp time, int64_t *out) {
    return !__builtin_mul_overflow(time.tv_sec, NANOS, out) &&
           !__builtin_add_overflow(*out, time.tv_nsec, out);
}

/* An entry that is not plain gets only its inode number and kind, and Python examines it. */
static struct attributes examine(int folder, const struct dirent64 *entry, uint64_t device,
                                 uint16_t number) {
    struct statx s;
    int64_t mtime, ctime, atime, birth;
    int flags = AT_SYMLINK_NOFOLLOW | AT_NO_AUTOMOUNT;
    if (statx(folder, entry->d_name, flags, STATX_BASIC_STATS | STATX_BTIME, &s) ||
        s.stx_attributes & STATX_ATTR_AUTOMOUNT ||
        makedev(s.stx_dev_major, s.stx_dev_minor) != device || !to_nanos(s.stx_mtime, &mtime) ||
        !to_nanos(s.stx_ctime, &ctime) || !to_nanos(s.stx_atime, &atime))
        return (struct attributes){.ino = entry->d_ino,
                                   .mode = entry->d_type == DT_DIR ? S_IFDIR : S_IFREG};
    if (!(s.stx_mask & STATX_BTIME) || !to_nanos(s.stx_btime, &birth)) birth = 0;
    return (struct attributes){s.stx_ino, s.stx_size, mtime, ctime, number, s.stx_mode, s.stx_nlink,
                               s.stx_uid, s.stx_gid, makedev(s.stx_rdev_major, s.stx_rdev_minor),
                               s.stx_blocks, atime, birth};
}

/* The next entries of a folder on `device`, which Python calls `number`. 0 at the end, or -1. */
int batch_list(int folder, uint64_t device, uint16_t number, struct page *page) {
    int count = 0;
    while (!count) {
        long size = syscall(SYS_getdents64, folder, page->raw, sizeof page->raw);
        if (size <= 0) return size;
        for (long at = 0; at < size;) {
            const struct dirent64 *entry = (const void *)(page->raw + at);
            at += entry->d_reclen;
            if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, ".."))
                page->entries[count++] =
                    (struct listed){entry->d_name, examine(folder, entry, device, number)};
        }
    }
    return count;
}
