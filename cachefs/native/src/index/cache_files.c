/* Cache files by their ids. */
#include "cache_files.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../journal/journal.h"

/* Headers older than Linux 6.9 lack these. */
struct backing_map { int32_t fd; uint32_t flags; uint64_t padding; };
#define IOC_BACKING_OPEN _IOW(229, 1, struct backing_map)
#define IOC_BACKING_CLOSE _IOW(229, 2, uint32_t)

#define NAME_SIZE 48

static int device = -1, data_folder = -1; /* set before the threads start */

void cache_files_attach(int fuse_device) { device = fuse_device; }

void cache_files_use_folder(int folder) { data_folder = folder; }

/* The same layout as in cache/store.py. */
static const char *name_of(uint64_t file, char name[NAME_SIZE]) {
    snprintf(name, NAME_SIZE, "%" PRIx64 "/%" PRIx64 ".chunks", file >> 12, file);
    return name;
}

int cache_file_open(uint64_t file) {
    char name[NAME_SIZE];
    return openat(data_folder, name_of(file, name), O_RDONLY | O_CLOEXEC | O_NOATIME);
}

int cache_file_create(uint64_t file) {
    char name[NAME_SIZE];
    return openat(data_folder, name_of(file, name), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
}

int cache_file_begin_change(struct change *change, uint64_t file) {
    char name[NAME_SIZE];
    int fd = openat(data_folder, name_of(file, name), O_WRONLY | O_CLOEXEC | O_NOATIME);
    if (fd < 0) return errno;
    int error = seal_begin_change(change, fd);
    if (error) close(fd);
    return error;
}

int cache_file_write(const struct change *change, const char *data, size_t size, uint64_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t count = pwrite(change->fd, data + done, size - done, offset + done);
        if (count <= 0) return count ? errno : EIO;
        done += count;
    }
    return 0;
}

int cache_file_end_change(struct change *change) {
    int error = seal_end_change(change);
    return close(change->fd) && !error ? errno : error;
}

bool cache_file_is_sealed(uint64_t file) {
    char name[NAME_SIZE];
    struct stat stat;
    if (fstatat(data_folder, name_of(file, name), &stat, 0)) return false;
    if (is_sealed(&stat)) return true;
    int fd = cache_file_open(file);
    if (fd < 0) return false;
    int error = seal_check(fd);
    close(fd);
    return !error;
}

/* Returns false if the cache file cannot be opened, or another program has changed it. */
bool backing_open(struct backing *backing) {
    struct backing_map map = {.fd = cache_file_open(backing->file)};
    if (map.fd < 0) return false;
    if (seal_check(map.fd)) {
        close(map.fd);
        return false;
    }
    int id = ioctl(device, IOC_BACKING_OPEN, &map);
    if (id > 0) {
        journal_put(BACKING, id, "", 0);
        journal_head->last_backing = id;
    }
    close(map.fd);
    backing->id = id < 0 ? 0 : id;
    return true;
}

void backing_close(int id) {
    if (id) {
        ioctl(device, IOC_BACKING_CLOSE, &id);
        journal_drop(BACKING, id);
    }
}

/* Returns 0, or the errno with which the kernel refuses to pass reads through to this file. */
int try_passthrough(int fuse_device, int fd) {
    int id = ioctl(fuse_device, IOC_BACKING_OPEN, &(struct backing_map){.fd = fd});
    if (id > 0 && !journal_head->last_backing) journal_head->last_backing = id;
    if (id < 0) return errno;
    ioctl(fuse_device, IOC_BACKING_CLOSE, &id);
    return 0;
}
