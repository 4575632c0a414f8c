/* What real servers and their clients do, and a local disk does not. Each has a switch. */
#include "slowfs.h"

#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fsuid.h>
#include <unistd.h>

struct traits traits;

bool read_traits(const char *text) {
    return sscanf(text, "%d %d %d %d %d %d %d %d %lf", &traits.no_acls, &traits.ignore_case,
                  &traits.made_up_inodes, &traits.server_locks, &traits.process_locks,
                  &traits.server_copy, &traits.no_readdirplus, &traits.clock_ahead,
                  &traits.stamp_delay) == 9;
}

bool is_unsupported(const char *xattr) {
    const char prefix[] = "system.posix_acl_";
    return traits.no_acls && xattr && !strncmp(xattr, prefix, sizeof prefix - 1);
}

const char *stored_name(int folder_fd, const char *name, char room[NAME_MAX + 1]) {
    if (!traits.ignore_case || !name) return name;
    DIR *folder = opendir(PATH(folder_fd));
    if (!folder) return name;
    for (struct dirent *found; name != room && (found = readdir(folder));)
        if (!strcasecmp(found->d_name, name)) name = strcpy(room, found->d_name);
    closedir(folder);
    return name;
}

static void *stamp(void *file) {
    int fd = (intptr_t)file;
    usleep(traits.stamp_delay * 1e6);
    setfsuid(0);
    utimensat(AT_FDCWD, PATH(fd), (struct timespec[]){{0, UTIME_OMIT}, {0, UTIME_NOW}}, 0);
    counters[LATE_STAMPS]++;
    close(fd);
    return NULL;
}

void stamp_later(int fd) {
    pthread_t thread;
    if (!traits.stamp_delay) return;
    /* A duplicate would keep the handle's flock alive. */
    void *file = (void *)(intptr_t)open(PATH(fd), O_PATH);
    if (!pthread_create(&thread, NULL, stamp, file)) pthread_detach(thread);
}
