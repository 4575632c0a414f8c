/* Listing, reading and writing many small files. In Python, handing the interpreter's lock around
 * at each of these system calls costs several times what the calls do. */
#include "fastpath.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define NANOS 1000000000

static int64_t nanos(struct statx_timestamp time) {
    return (uint64_t)time.tv_sec * NANOS + time.tv_nsec;
}

/* Fills in the stamps that the file has after the read. Python retries a failure, and reports it. */
void batch_read(int folder, struct whole_file *file) {
    struct open_how how = {.flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY,
                           .resolve = RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS};
    struct statx found;
    int fd = syscall(SYS_openat2, folder, file->path, &how, sizeof how);
    if (fd < 0) return;
    file->done = pread(fd, file->data, file->size, 0) == (ssize_t)file->size &&
                 !statx(fd, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &found) &&
                 S_ISREG(found.stx_mode) && found.stx_size == file->size;
    if (file->done) {
        file->ino = found.stx_ino;
        file->mtime = nanos(found.stx_mtime), file->ctime = nanos(found.stx_ctime);
    }
    close(fd);
}

void batch_write(int folder, struct whole_file *file) {
    int fd = openat(folder, file->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0) return;
    file->done = write(fd, file->data, file->size) == (ssize_t)file->size;
    file->done &= !close(fd);
}

static bool to_nanos(struct timespec time, int64_t *out) {
    return !__builtin_mul_overflow(time.tv_sec, NANOS, out) &&
           !__builtin_add_overflow(*out, time.tv_nsec, out);
}

/* An entry that is not plain gets only its inode number and kind, and Python examines it. */
static struct attributes examine(int folder, const struct dirent64 *entry, uint64_t device,
                                 uint16_t number) {
    struct stat s;
    int64_t mtime, ctime, atime;
    if (fstatat(folder, entry->d_name, &s, AT_SYMLINK_NOFOLLOW) || s.st_dev != device ||
        !to_nanos(s.st_mtim, &mtime) || !to_nanos(s.st_ctim, &ctime) || !to_nanos(s.st_atim, &atime))
        return (struct attributes){.ino = entry->d_ino,
                                   .mode = entry->d_type == DT_DIR ? S_IFDIR : S_IFREG};
    return (struct attributes){s.st_ino, s.st_size, mtime, ctime, number, s.st_mode, s.st_nlink,
                               s.st_uid, s.st_gid, s.st_rdev, s.st_blocks, atime};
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
