/* Reading and writing whole small files. In Python, handing the interpreter's lock around at each
 * of these system calls costs several times what the calls do. */
#include "fastpath.h"

#include <fcntl.h>
#include <linux/openat2.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int64_t nanos(struct statx_timestamp time) {
    return (uint64_t)time.tv_sec * 1000000000 + time.tv_nsec;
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
