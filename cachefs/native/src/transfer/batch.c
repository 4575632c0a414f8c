/* Listing, reading and writing many small files. In Python, handing the interpreter's lock around
 * at each of these system calls costs several times what the calls do. */
#include "batch.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../engine/paths.h"

#define SEAL_LEAD_NANOS 10000000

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

/* An entry that is not plain gets only its inode number and kind, and Python examines it. */
static struct attributes describe(int folder, const struct dirent64 *entry, uint64_t device,
                                  uint16_t number) {
    struct attributes found;
    if (!examine(folder, entry->d_name, 0, device, number, &found)) return found;
    return (struct attributes){.ino = entry->d_ino,
                               .mode = entry->d_type == DT_DIR ? S_IFDIR : S_IFREG};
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
                    (struct listed){entry->d_name, describe(folder, entry, device, number)};
        }
    }
    return count;
}
