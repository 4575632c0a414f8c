/* A writable FUSE mirror of a folder that behaves like a NAS. slow.py builds and drives it.
 *
 * usage: slowfs BACKING MOUNTPOINT ATTR_TIMEOUT SQUASH_ROOT TRAITS
 */
#include "slowfs.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <linux/fuse.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/xattr.h>
#include <unistd.h>

enum { MAX_THREADS = 2000, MAX_BACKGROUND = 1000, MAX_IO = 1 << 20 };

struct handle { int fd; bool direct; atomic_bool wrote; };

double attr_timeout;
static struct fuse_session *session;

#define HANDLE ((struct handle *)fi->fh)
#define ADMIT(...) struct call call = {.req = req, __VA_ARGS__}; if (!admit(&call)) return
/* Answer with the error of a system call, or with the late one, and leave. */
#define CHECK(result) if (failed(&call, result)) return
#define FINISH(result) CHECK(result); fuse_reply_err(req, 0)

static bool failed(struct call *call, long result) {
    int error = result < 0 ? errno : call->late_error;
    if (error) fuse_reply_err(call->req, error);
    return error;
}

static void reply_entry(struct call *call, int result) {
    struct fuse_entry_param entry;
    if (failed(call, result)) return;
    if (failed(call, remember(openat(call->fd, call->name, O_PATH | O_NOFOLLOW), &entry))) return;
    fuse_reply_entry(call->req, &entry);
}

static void reply_attr(struct call *call, fuse_ino_t ino) {
    struct stat attr;
    if (failed(call, fstat(call->fd, &attr))) return;
    present(ino, &attr);
    fuse_reply_attr(call->req, &attr, attr_timeout);
}

static void on_init(void *, struct fuse_conn_info *conn) {
    conn->max_write = MAX_IO;
    conn->max_background = conn->congestion_threshold = MAX_BACKGROUND;
    /* AUTO_INVAL_DATA would add a round trip to each read once the attributes have expired. */
    conn->want &= ~(FUSE_CAP_AUTO_INVAL_DATA | FUSE_CAP_READDIRPLUS_AUTO | FUSE_CAP_SPLICE_READ |
                    FUSE_CAP_HANDLE_KILLPRIV);
    if (!traits.server_locks) conn->want &= ~(FUSE_CAP_POSIX_LOCKS | FUSE_CAP_FLOCK_LOCKS);
}

static void on_lookup(fuse_req_t req, fuse_ino_t parent, const char *name) {
    counters[LOOKUPS]++;
    ADMIT(LOOKUP, node_fd(parent), name);
    reply_entry(&call, 0);
}

static void on_forget(fuse_req_t req, fuse_ino_t ino, uint64_t lookups) {
    forget(ino, lookups);
    fuse_reply_none(req);
}

static void on_getattr(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *) {
    counters[GETATTRS]++;
    counters[STAT_FLUSHES] += note_dirty(ino, false);
    ADMIT(GETATTR, node_fd(ino));
    reply_attr(&call, ino);
}

static void on_setattr(fuse_req_t req, fuse_ino_t ino, struct stat *to, int set,
                       struct fuse_file_info *fi) {
    ADMIT(SETATTR, node_fd(ino));
    note_dirty(ino, false);
    int result = 0;
    if (set & (FUSE_SET_ATTR_UID | FUSE_SET_ATTR_GID))
        result = fchownat(call.fd, "", set & FUSE_SET_ATTR_UID ? to->st_uid : (uid_t)-1,
                          set & FUSE_SET_ATTR_GID ? to->st_gid : (gid_t)-1, AT_EMPTY_PATH);
    if (!result && set & FUSE_SET_ATTR_MODE) result = chmod(PATH(call.fd), to->st_mode);
    if (!result && set & FUSE_SET_ATTR_SIZE)
        result = fi ? ftruncate(HANDLE->fd, to->st_size) : truncate(PATH(call.fd), to->st_size);
    if (!result && set & (FUSE_SET_ATTR_ATIME | FUSE_SET_ATTR_MTIME)) {
        struct timespec times[] = {to->st_atim, to->st_mtim};
        for (int i = 0; i < 2; i++) times[i].tv_sec -= traits.clock_ahead;
        if (!(set & FUSE_SET_ATTR_ATIME)) times[0].tv_nsec = UTIME_OMIT;
        if (!(set & FUSE_SET_ATTR_MTIME)) times[1].tv_nsec = UTIME_OMIT;
        if (set & FUSE_SET_ATTR_ATIME_NOW) times[0].tv_nsec = UTIME_NOW;
        if (set & FUSE_SET_ATTR_MTIME_NOW) times[1].tv_nsec = UTIME_NOW;
        result = utimensat(AT_FDCWD, PATH(call.fd), times, 0);
    }
    CHECK(result);
    reply_attr(&call, ino);
}

static void on_readlink(fuse_req_t req, fuse_ino_t ino) {
    char target[PATH_MAX + 1] = "";
    ADMIT(READLINK, node_fd(ino));
    CHECK(readlinkat(call.fd, "", target, PATH_MAX));
    fuse_reply_readlink(req, target);
}

static void on_mknod(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode, dev_t dev) {
    ADMIT(CREATE, node_fd(parent), name);
    reply_entry(&call, mknodat(call.fd, call.name, mode, dev));
}

static void on_mkdir(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode) {
    ADMIT(MKDIR, node_fd(parent), name);
    reply_entry(&call, mkdirat(call.fd, call.name, mode));
}

static void on_symlink(fuse_req_t req, const char *target, fuse_ino_t parent, const char *name) {
    ADMIT(SYMLINK, node_fd(parent), name);
    reply_entry(&call, symlinkat(target, call.fd, call.name));
}

static void on_link(fuse_req_t req, fuse_ino_t ino, fuse_ino_t parent, const char *name) {
    ADMIT(LINK, node_fd(parent), name);
    reply_entry(&call, linkat(AT_FDCWD, PATH(node_fd(ino)), call.fd, call.name, AT_SYMLINK_FOLLOW));
}

static void on_unlink(fuse_req_t req, fuse_ino_t parent, const char *name) {
    ADMIT(UNLINK, node_fd(parent), name);
    FINISH(unlinkat(call.fd, call.name, 0));
}

static void on_rmdir(fuse_req_t req, fuse_ino_t parent, const char *name) {
    ADMIT(RMDIR, node_fd(parent), name);
    FINISH(unlinkat(call.fd, call.name, AT_REMOVEDIR));
}

static void on_rename(fuse_req_t req, fuse_ino_t parent, const char *name, fuse_ino_t new_parent,
                      const char *new_name, unsigned flags) {
    ADMIT(RENAME, node_fd(parent), name, node_fd(new_parent), new_name);
    FINISH(renameat2(call.fd, call.name, call.target_fd, call.target, flags));
}

/* Leaves keep_cache off, so every open drops the file's pages. */
static int open_handle(struct call *call, const char *path, mode_t mode, struct fuse_file_info *fi) {
    int fd = openat(call->fd, path, fi->flags & ~(O_NOFOLLOW | O_DIRECT), mode);
    if (failed(call, fd)) return close(fd), -1;
    /* The page cache takes a short read for the end of the file, and pads it with zeros. */
    fi->direct_io = cuts_short(fd, false);
#if FUSE_MINOR_VERSION >= 11
    fi->noflush = (fi->flags & O_ACCMODE) == O_RDONLY && !traits.server_locks;
#endif
    fi->fh = (uint64_t)malloc(sizeof *HANDLE);
    *HANDLE = (struct handle){fd, fi->direct_io, false};
    counters[OPENS]++;
    counters[OPEN_FILES]++;
    return fd;
}

static void close_handle(struct fuse_file_info *fi) {
    close(HANDLE->fd);
    free(HANDLE);
    counters[OPEN_FILES]--;
}

static void on_open(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *fi) {
    ADMIT(OPEN, node_fd(ino));
    if (open_handle(&call, PATH(call.fd), 0, fi) >= 0) fuse_reply_open(req, fi);
}

static void on_create(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode,
                      struct fuse_file_info *fi) {
    ADMIT(CREATE, node_fd(parent), name);
    struct fuse_entry_param entry;
    int fd = open_handle(&call, call.name, mode, fi);
    if (fd < 0) return;
    if (failed(&call, remember(open(PATH(fd), O_PATH), &entry)))
        close_handle(fi);
    else
        fuse_reply_create(req, &entry, fi);
}

static void on_release(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *fi) {
    drop_record_locks(req, ino, fi, true);
    close_handle(fi);
    fuse_reply_err(req, 0);
}

static void on_read(fuse_req_t req, fuse_ino_t, size_t size, off_t at, struct fuse_file_info *fi) {
    static __thread char *buffer;
    ADMIT(READ, HANDLE->fd, .end = at + size);
    if (!buffer) buffer = malloc(MAX_IO);
    if (HANDLE->direct && size > 1 && cuts_short(call.fd, true)) size /= 2;
    ssize_t got = pread(call.fd, buffer, size, at);
    CHECK(got);
    transfer(got);
    counters[READS]++;
    counters[READ_BYTES] += got;
    fuse_reply_buf(req, buffer, got);
}

static void on_write(fuse_req_t req, fuse_ino_t ino, const char *data, size_t size, off_t at,
                     struct fuse_file_info *fi) {
    ADMIT(WRITE, HANDLE->fd);
    if (is_locked_out(req, fi)) return (void)fuse_reply_err(req, EACCES);
    transfer(size);
    ssize_t put = pwrite(call.fd, data, size, at);
    HANDLE->wrote = true;
    note_dirty(ino, true);
    stamp_later(call.fd);
    counters[WRITES]++;
    if (put > 0) counters[WRITTEN_BYTES] += put;
    CHECK(put);
    fuse_reply_write(req, put);
}

static void on_flush(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *fi) {
    drop_record_locks(req, ino, fi, false);
    note_dirty(ino, false);
    if (!atomic_exchange(&HANDLE->wrote, false)) return (void)fuse_reply_err(req, 0);
    ADMIT(FLUSH, HANDLE->fd);
    FINISH(0);
}

/* The backing folder stands for a NAS with a battery-backed cache: no wait for its disk. */
static void on_fsync(fuse_req_t req, fuse_ino_t ino, int, struct fuse_file_info *) {
    counters[FSYNCS]++;
    note_dirty(ino, false);
    ADMIT(FSYNC, node_fd(ino));
    FINISH(0);
}

static void on_fallocate(fuse_req_t req, fuse_ino_t, int mode, off_t at, off_t length,
                         struct fuse_file_info *fi) {
    ADMIT(WRITE, HANDLE->fd);
    FINISH(fallocate(call.fd, mode, at, length));
}

static void on_lseek(fuse_req_t req, fuse_ino_t, off_t at, int whence, struct fuse_file_info *fi) {
    ADMIT(SEEK, HANDLE->fd);
    CHECK(at = lseek(call.fd, at, whence));
    fuse_reply_lseek(req, at);
}

static void on_copy(fuse_req_t req, fuse_ino_t, off_t from, struct fuse_file_info *in, fuse_ino_t,
                    off_t to, struct fuse_file_info *fi, size_t size, int flags) {
    /* The kernel then reads and writes. */
    if (!traits.server_copy) return (void)fuse_reply_err(req, ENOSYS);
    ADMIT(COPY, HANDLE->fd);
    if (size > INT_MAX) size = INT_MAX;
    ssize_t put = copy_file_range(((struct handle *)in->fh)->fd, &from, call.fd, &to, size, flags);
    HANDLE->wrote = true;
    CHECK(put);
    counters[COPIED_BYTES] += put;
    fuse_reply_write(req, put);
}

/* Like an NFS client, forget the file's pages and attributes on getting a lock. */
static void reply_lock(struct call *call, fuse_ino_t ino, int result, bool taken) {
    if (failed(call, result)) return;
    if (taken) fuse_lowlevel_notify_inval_inode(session, ino, 0, 0);
    fuse_reply_err(call->req, 0);
}

static void on_getlk(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *fi, struct flock *range) {
    counters[LOCKS]++;
    ADMIT(LOCK, HANDLE->fd);
    CHECK(record_lock(&call, ino, fi, F_OFD_GETLK, range));
    fuse_reply_lock(req, range);
}

static void on_setlk(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *fi, struct flock *range,
                     int wait) {
    counters[LOCKS]++;
    ADMIT(LOCK, HANDLE->fd);
    int result;
    while ((result = record_lock(&call, ino, fi, F_OFD_SETLK, range)) && wait && waits_on(req)) {}
    reply_lock(&call, ino, result, range->l_type != F_UNLCK);
}

static void on_flock(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *fi, int how) {
    counters[LOCKS]++;
    ADMIT(LOCK, HANDLE->fd);
    int result;
    while ((result = flock(call.fd, how | LOCK_NB)) && !(how & LOCK_NB) && waits_on(req)) {}
    reply_lock(&call, ino, result, !(how & LOCK_UN));
}

static void on_opendir(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *fi) {
    ADMIT(READDIR, node_fd(ino), .no_trip = true);
    DIR *folder = opendir(PATH(call.fd));
    if (failed(&call, folder ? 0 : -1)) return (void)(folder && closedir(folder));
    fi->fh = (uint64_t)folder;
    fuse_reply_open(req, fi);
}

static void on_readdirplus(fuse_req_t req, fuse_ino_t ino, size_t size, off_t at,
                           struct fuse_file_info *fi) {
    ADMIT(READDIR, node_fd(ino), .no_trip = true);
    CHECK(0);
    DIR *folder = (DIR *)fi->fh;
    char *page = malloc(size);
    size_t used = 0;
    seekdir(folder, at);
    for (struct dirent *found; (found = readdir(folder));) {
        const char *name = found->d_name;
        if (fuse_add_direntry_plus(req, NULL, 0, name, NULL, 0) > size - used) break;
        struct fuse_entry_param entry;
        bool dots = !strcmp(name, ".") || !strcmp(name, "..");
        /* An entry with no node is a plain READDIR's: the kernel learns nothing of its file. */
        bool bare = dots || traits.no_readdirplus;
        if (remember(bare ? -1 : openat(call.fd, name, O_PATH | O_NOFOLLOW), &entry))
            entry.attr = (struct stat){.st_ino = found->d_ino, .st_mode = DTTOIF(found->d_type)};
        used += fuse_add_direntry_plus(req, page + used, size - used, name, &entry, found->d_off);
    }
    /* NFS marks the last page, so the empty one after it is free. */
    if (used) {
        counters[READDIRS]++;
        round_trip();
        transfer(used);
    }
    fuse_reply_buf(req, page, used);
    free(page);
}

static void on_releasedir(fuse_req_t req, fuse_ino_t, struct fuse_file_info *fi) {
    closedir((DIR *)fi->fh);
    fuse_reply_err(req, 0);
}

static void on_statfs(fuse_req_t req, fuse_ino_t ino) {
    struct statvfs space;
    ADMIT(STATFS, node_fd(ino));
    CHECK(fstatvfs(call.fd, &space));
    fuse_reply_statfs(req, &space);
}

static void on_access(fuse_req_t req, fuse_ino_t ino, int mask) {
    ADMIT(ACCESS, node_fd(ino));
    FINISH(faccessat(AT_FDCWD, PATH(call.fd), mask, AT_EACCESS));
}

/* Without a name, this lists the names. */
static void on_getxattr(fuse_req_t req, fuse_ino_t ino, const char *name, size_t size) {
    char value[XATTR_SIZE_MAX];
    /* The kernel asks for this one before each write, and NFS does not pass it on. */
    if (name && !strcmp(name, "security.capability")) return (void)fuse_reply_err(req, ENODATA);
    if (is_unsupported(name)) return (void)fuse_reply_err(req, EOPNOTSUPP);
    ADMIT(XATTR, node_fd(ino));
    ssize_t got = name ? getxattr(PATH(call.fd), name, value, size) : listxattr(PATH(call.fd), value, size);
    CHECK(got);
    size ? fuse_reply_buf(req, value, got) : fuse_reply_xattr(req, got);
}

static void on_listxattr(fuse_req_t req, fuse_ino_t ino, size_t size) {
    on_getxattr(req, ino, NULL, size);
}

static void on_setxattr(fuse_req_t req, fuse_ino_t ino, const char *name, const char *value,
                        size_t size, int flags) {
    if (is_unsupported(name)) return (void)fuse_reply_err(req, EOPNOTSUPP);
    ADMIT(XATTR, node_fd(ino));
    FINISH(setxattr(PATH(call.fd), name, value, size, flags));
}

static void on_removexattr(fuse_req_t req, fuse_ino_t ino, const char *name) {
    ADMIT(XATTR, node_fd(ino));
    FINISH(removexattr(PATH(call.fd), name));
}

static const struct fuse_lowlevel_ops operations = {
    .init = on_init, .lookup = on_lookup, .forget = on_forget, .getattr = on_getattr,
    .setattr = on_setattr, .readlink = on_readlink, .mknod = on_mknod, .mkdir = on_mkdir,
    .symlink = on_symlink, .link = on_link, .unlink = on_unlink, .rmdir = on_rmdir,
    .rename = on_rename, .open = on_open, .create = on_create, .release = on_release,
    .read = on_read, .write = on_write, .flush = on_flush, .fsync = on_fsync,
    .fsyncdir = on_fsync, .fallocate = on_fallocate, .lseek = on_lseek, .opendir = on_opendir,
    .readdirplus = on_readdirplus, .releasedir = on_releasedir, .statfs = on_statfs,
    .access = on_access, .getxattr = on_getxattr, .listxattr = on_listxattr,
    .setxattr = on_setxattr, .removexattr = on_removexattr, .copy_file_range = on_copy,
    .getlk = on_getlk, .setlk = on_setlk, .flock = on_flock,
};

#if FUSE_MINOR_VERSION >= 14
static ssize_t receive(int fd, void *buffer, size_t size, void *) { return read(fd, buffer, size); }

/* The first reply is INIT's. libfuse 3.14 leaves out the flag for parallel lookups in a folder. */
static ssize_t reply(int fd, struct iovec *parts, int count, void *) {
    static atomic_bool greeted;
    if (!greeted && count > 1) {
        struct fuse_init_out *init = parts[1].iov_base;
        init->flags |= FUSE_PARALLEL_DIROPS;
        greeted = true;
    }
    return writev(fd, parts, count);
}

static int serve(void) {
    struct fuse_custom_io io = {.read = receive, .writev = reply};
    if (fuse_session_custom_io(session, &io, fuse_session_fd(session))) return 1;
    struct fuse_loop_config *loop = fuse_loop_cfg_create();
    fuse_loop_cfg_set_max_threads(loop, MAX_THREADS);
    return fuse_session_loop_mt(session, loop);
}
#else /* Enough for the demo. Wheels have libfuse 3.10. */
static int serve(void) {
    return fuse_session_loop_mt(session, &(struct fuse_loop_config){.max_idle_threads = MAX_THREADS});
}
#endif

int main(int argc, char **argv) {
    if (argc != 7 || !read_traits(argv[5])) return 2;
    int root_fd = open_root(argv[1]);
    if (root_fd < 0) return perror(argv[1]), 1;
    attr_timeout = atof(argv[3]);
    squash_root = atoi(argv[4]);
    umask(0);
    prctl(PR_SET_TIMERSLACK, 1);

    char *options[] = {argv[0], argv[6], "-oallow_other"};
    struct fuse_args args = FUSE_ARGS_INIT(geteuid() ? 2 : 3, options);
    session = fuse_session_new(&args, &operations, sizeof operations, NULL);
    if (!session || fuse_session_mount(session, argv[2])) return 1;

    pthread_t control;
    pthread_create(&control, NULL, obey, &root_fd);
    _exit(serve() != 0);
}
