/* Cache files by their ids. Python makes and changes them, and the threads only read. */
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

#define MAX_CHANGING 32 /* more than Python has threads on the cache disk */
#define NAME_SIZE 48

static int device = -1, data_folder = -1; /* set before the threads start */
/* The cache files that Python is changing, and zeros. Python writes it; `lock` guards it. */
static uint64_t changing[MAX_CHANGING];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void cache_files_attach(int fuse_device, int folder) {
    device = fuse_device;
    data_folder = folder;
}

/* The same layout as in cache/store.py. */
static const char *name_of(uint64_t file, char name[NAME_SIZE]) {
    snprintf(name, NAME_SIZE, "%" PRIx64 "/%" PRIx64 ".chunks", file >> 12, file);
    return name;
}

int cache_file_open(uint64_t file) {
    char name[NAME_SIZE];
    return openat(data_folder, name_of(file, name), O_RDONLY | O_CLOEXEC | O_NOATIME);
}

static uint64_t *find_changing(uint64_t file) {
    for (uint64_t *at = changing; at < changing + MAX_CHANGING; at++)
        if (*at == file) return at;
    return NULL;
}

void cache_file_note_changing(uint64_t file, bool is_changing) {
    LOCKED;
    uint64_t *at = find_changing(file);
    if (!at) at = find_changing(0);
    if (at) *at = is_changing ? file : 0;
}

/* See cache/seals.py. A false alarm only sends the request to Python, which looks again. */
static bool is_sealed(uint64_t file, const struct stat *stat) {
    struct timespec mtime = stat->st_mtim;
    struct timespec ctime = stat->st_ctim;
    if (mtime.tv_sec == ctime.tv_sec ? mtime.tv_nsec > ctime.tv_nsec : mtime.tv_sec > ctime.tv_sec)
        return true;
    LOCKED;
    return find_changing(file);
}

bool cache_file_is_sealed(uint64_t file) {
    char name[NAME_SIZE];
    struct stat stat;
    return !fstatat(data_folder, name_of(file, name), &stat, 0) && is_sealed(file, &stat);
}

bool cache_file_fd_is_sealed(uint64_t file, int fd) {
    struct stat stat;
    return !fstat(fd, &stat) && is_sealed(file, &stat);
}

/* Returns false if the cache file cannot be opened, or another program has changed it. */
bool backing_open(struct backing *backing) {
    struct backing_map map = {.fd = cache_file_open(backing->file)};
    if (map.fd < 0) return false;
    if (!cache_file_fd_is_sealed(backing->file, map.fd)) {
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
