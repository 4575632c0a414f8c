/* Attributes. A loan shows and changes those of its real file. */
#include "hooks.h"

#include <stdarg.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/time.h>

#include "locks.h"

static int described(int result, int fd, struct stat *out) {
    struct loan loan;
    if (result || !may_be_loan(out->st_dev)) return result;
    if (!find_loan_as(fd, (struct identity){out->st_dev, out->st_ino, out->st_mode}, &loan))
        return 0;
    return with_errno(describe(&loan, out));
}

static bool names_descriptor(const char *path, int flags) {
    return flags & AT_EMPTY_PATH && (!path || !*path);
}

/* `path` is then the real file's. If that is gone, the loan itself answers. */
#define FOLLOW_NAME(flags)    \
    const char *given = path; \
    LEAD_BACK(path);          \
    if (path != given && (!*path || (flags) & AT_SYMLINK_NOFOLLOW)) path = given

static struct timespec time_of(struct statx_timestamp time) {
    return (struct timespec){time.tv_sec, time.tv_nsec};
}

/* After a read a client asks its server for the new atime. But this read was not the program's. */
static bool stat_unread(int fd, struct stat *out) {
    struct statx x;
    unsigned mask = STATX_BASIC_STATS & ~STATX_ATIME;
    if (!out || !was_spooled(fd) || SYS(statx, fd, "", AT_EMPTY_PATH, mask, &x)) return false;
    *out = (struct stat){
        .st_dev = makedev(x.stx_dev_major, x.stx_dev_minor),
        .st_ino = x.stx_ino,
        .st_mode = x.stx_mode,
        .st_nlink = x.stx_nlink,
        .st_uid = x.stx_uid,
        .st_gid = x.stx_gid,
        .st_rdev = makedev(x.stx_rdev_major, x.stx_rdev_minor),
        .st_size = x.stx_size,
        .st_blksize = x.stx_blksize,
        .st_blocks = x.stx_blocks,
        .st_atim = time_of(x.stx_atime),
        .st_mtim = time_of(x.stx_mtime),
        .st_ctim = time_of(x.stx_ctime),
    };
    return true;
}

#define FSTAT(name, arguments)                                                                \
    catch_up(fd);                                                                             \
    int result = stat_unread(fd, out) ? 0 : NEXT_OR(name, arguments, SYS(fstat, fd, out));    \
    return described(result, fd, out)

#define FSTATAT(name, arguments)                                                  \
    FOLLOW_NAME(flags);                                                           \
    catch_up(fd);                                                                 \
    int result = NEXT_OR(name, arguments, SYS(newfstatat, fd, path, out, flags)); \
    return !result && names_descriptor(path, flags) ? described(result, fd, out) : result

#define STAT(name, arguments) \
    FOLLOW_NAME(0);           \
    return NEXT_OR(name, arguments, SYS(newfstatat, AT_FDCWD, path, out, 0))

/* Programs that were built before glibc 2.33 call those with a version. */
#define HOOK_STATS(bits)                                                                         \
    HOOK(int, fstat##bits, int fd, struct stat *out) { FSTAT(fstat##bits, (fd, out)); }          \
    HOOK(int, __fxstat##bits, int version, int fd, struct stat *out) {                           \
        FSTAT(__fxstat##bits, (version, fd, out));                                               \
    }                                                                                            \
    HOOK(int, fstatat##bits, int fd, const char *path, struct stat *out, int flags) {            \
        FSTATAT(fstatat##bits, (fd, path, out, flags));                                          \
    }                                                                                            \
    HOOK(int, __fxstatat##bits, int version, int fd, const char *path, struct stat *out,         \
         int flags) {                                                                            \
        FSTATAT(__fxstatat##bits, (version, fd, path, out, flags));                              \
    }                                                                                            \
    HOOK(int, stat##bits, const char *path, struct stat *out) { STAT(stat##bits, (path, out)); } \
    HOOK(int, __xstat##bits, int version, const char *path, struct stat *out) {                  \
        STAT(__xstat##bits, (version, path, out));                                               \
    }
HOOK_STATS()
HOOK_STATS(64)

static struct statx_timestamp timestamp(struct timespec time) {
    return (struct statx_timestamp){.tv_sec = time.tv_sec, .tv_nsec = time.tv_nsec};
}

static int described_in_full(int result, int fd, struct statx *out) {
    struct loan loan;
    struct stat found;
    if (result) return result;
    struct identity identity = {makedev(out->stx_dev_major, out->stx_dev_minor), out->stx_ino,
                                out->stx_mode};
    if (!find_loan_as(fd, identity, &loan)) return 0;
    int error = SYS(fstat, fd, &found);
    if (error || (error = describe(&loan, &found))) return with_errno(error);
    *out = (struct statx){
        .stx_mask = STATX_BASIC_STATS,
        .stx_blksize = found.st_blksize,
        .stx_nlink = found.st_nlink,
        .stx_uid = found.st_uid,
        .stx_gid = found.st_gid,
        .stx_mode = found.st_mode,
        .stx_ino = found.st_ino,
        .stx_size = found.st_size,
        .stx_blocks = found.st_blocks,
        .stx_atime = timestamp(found.st_atim),
        .stx_ctime = timestamp(found.st_ctim),
        .stx_mtime = timestamp(found.st_mtim),
        .stx_dev_major = major(found.st_dev),
        .stx_dev_minor = minor(found.st_dev),
    };
    return 0;
}

HOOK(int, statx, int fd, const char *path, int flags, unsigned mask, struct statx *out) {
    FOLLOW_NAME(flags);
    catch_up(fd);
    int result =
        NEXT_OR(statx, (fd, path, flags, mask, out), SYS(statx, fd, path, flags, mask, out));
    return !result && names_descriptor(path, flags) ? described_in_full(result, fd, out) : result;
}

#ifdef HAS_OWN_SYSTEM_CALL
/* Rust and libuv call statx this way. */
HOOK(long, syscall, long number, ...) {
    long a[6];
    va_list rest;
    va_start(rest, number);
    for (int n = 0; n < 6; n++) a[n] = va_arg(rest, long);
    va_end(rest);
    int error = number == SYS_flock ? before_flock(a[0], a[1]) : 0;
    if (error) return with_errno(error);
    long result = NEXT_OR(syscall, (number, a[0], a[1], a[2], a[3], a[4], a[5]),
                          system_call(number, a[0], a[1], a[2], a[3], a[4], a[5]));
    if (result) return result;
    if (number == SYS_flock) return after_lock(0, a[0]);
    if (number == SYS_fstat) return described(0, a[0], (struct stat *)a[1]);
    if (number == SYS_newfstatat && names_descriptor((char *)a[1], a[3]))
        return described(0, a[0], (struct stat *)a[2]);
    if (number == SYS_statx && names_descriptor((char *)a[1], a[2]))
        return described_in_full(0, a[0], (struct statx *)a[4]);
    return 0;
}
#endif

/* A path for a call that the cache file must not get: 1, 0 if `fd` is no such loan, or -errno. */
static int path_in_place_of(int fd, char path[PATH_BYTES]) {
    struct loan loan;
    if (!find_loan(fd, &loan) || !loan.is_cache_file) return 0;
    int error = real_path(&loan, path);
    return error ? error : 1;
}

#define BY_PATH_IF_LENT(fd, system_call)      \
    char real[PATH_BYTES];                    \
    int is_lent = path_in_place_of(fd, real); \
    if (is_lent) return is_lent < 0 ? with_errno(is_lent) : (system_call)

#define CHANGE(system_call) changed(with_errno(system_call), AT_FDCWD, real, 0)

HOOK(int, fchmod, int fd, mode_t mode) {
    BY_PATH_IF_LENT(fd, CHANGE(SYS(fchmodat, AT_FDCWD, real, mode)));
    return changed(NEXT(fchmod)(fd, mode), fd, "", 0);
}

HOOK(int, fchown, int fd, uid_t uid, gid_t gid) {
    BY_PATH_IF_LENT(fd, CHANGE(SYS(fchownat, AT_FDCWD, real, uid, gid, 0)));
    return changed(NEXT(fchown)(fd, uid, gid), fd, "", 0);
}

HOOK(int, futimens, int fd, const struct timespec *times) {
    BY_PATH_IF_LENT(fd, CHANGE(SYS(utimensat, AT_FDCWD, real, times, 0)));
    return changed(NEXT(futimens)(fd, times), fd, "", 0);
}

HOOK(int, futimes, int fd, const struct timeval *times) {
    BY_PATH_IF_LENT(fd, utimes(real, times));
    return changed(NEXT(futimes)(fd, times), fd, "", 0);
}

HOOK(int, fchownat, int folder, const char *path, uid_t uid, gid_t gid, int flags) {
    BY_PATH_IF_LENT(names_descriptor(path, flags) ? folder : -1,
                    CHANGE(SYS(fchownat, AT_FDCWD, real, uid, gid, 0)));
    LEAD_BACK(path);
    return changed(NEXT(fchownat)(folder, path, uid, gid, flags), folder, path, flags);
}

HOOK(int, utimensat, int folder, const char *path, const struct timespec *times, int flags) {
    BY_PATH_IF_LENT(names_descriptor(path, flags) ? folder : -1,
                    CHANGE(SYS(utimensat, AT_FDCWD, real, times, 0)));
    LEAD_BACK(path);
    return changed(NEXT(utimensat)(folder, path, times, flags), folder, path, flags);
}

#define HOOK_CHANGE(name, arguments, ...)                        \
    HOOK(int, name, const char *path, __VA_ARGS__) {             \
        LEAD_BACK(path);                                         \
        return changed(NEXT(name) arguments, AT_FDCWD, path, 0); \
    }
HOOK_CHANGE(chmod, (path, mode), mode_t mode)
HOOK_CHANGE(chown, (path, uid, gid), uid_t uid, gid_t gid)
HOOK_CHANGE(utime, (path, times), const void *times)
HOOK_CHANGE(utimes, (path, times), const struct timeval *times)
HOOK_CHANGE(setxattr, (path, name, value, size, flags), const char *name, const void *value,
            size_t size, int flags)
HOOK_CHANGE(removexattr, (path, name), const char *name)

#define HOOK_CHANGE_OF_NAME(name, arguments, ...)                                  \
    HOOK(int, name, const char *path, __VA_ARGS__) {                               \
        return changed(NEXT(name) arguments, AT_FDCWD, path, AT_SYMLINK_NOFOLLOW); \
    }
HOOK_CHANGE_OF_NAME(lchmod, (path, mode), mode_t mode)
HOOK_CHANGE_OF_NAME(lchown, (path, uid, gid), uid_t uid, gid_t gid)
HOOK_CHANGE_OF_NAME(lutimes, (path, times), const struct timeval *times)
HOOK_CHANGE_OF_NAME(lsetxattr, (path, name, value, size, flags), const char *name,
                    const void *value, size_t size, int flags)
HOOK_CHANGE_OF_NAME(lremovexattr, (path, name), const char *name)

HOOK(ssize_t, getxattr, const char *path, const char *name, void *value, size_t size) {
    FOLLOW_NAME(0);
    return NEXT(getxattr)(path, name, value, size);
}

HOOK(ssize_t, listxattr, const char *path, char *names, size_t size) {
    FOLLOW_NAME(0);
    return NEXT(listxattr)(path, names, size);
}

HOOK(int, fchmodat, int folder, const char *path, mode_t mode, int flags) {
    LEAD_BACK(path);
    return changed(NEXT(fchmodat)(folder, path, mode, flags), folder, path, flags);
}

HOOK(int, fsetxattr, int fd, const char *name, const void *value, size_t size, int flags) {
    BY_PATH_IF_LENT(fd, CHANGE(SYS(setxattr, real, name, value, size, flags)));
    return changed(NEXT(fsetxattr)(fd, name, value, size, flags), fd, "", 0);
}

HOOK(int, fremovexattr, int fd, const char *name) {
    BY_PATH_IF_LENT(fd, CHANGE(SYS(removexattr, real, name)));
    return changed(NEXT(fremovexattr)(fd, name), fd, "", 0);
}

HOOK(ssize_t, fgetxattr, int fd, const char *name, void *value, size_t size) {
    BY_PATH_IF_LENT(fd, with_errno(SYS(getxattr, real, name, value, size)));
    return NEXT(fgetxattr)(fd, name, value, size);
}

HOOK(ssize_t, flistxattr, int fd, char *names, size_t size) {
    BY_PATH_IF_LENT(fd, with_errno(SYS(listxattr, real, names, size)));
    return NEXT(flistxattr)(fd, names, size);
}

/* A program may sync what was written earlier through a descriptor that only reads. */
#define HOOK_SYNC(name)                                                               \
    HOOK(int, name, int fd) {                                                         \
        struct loan loan;                                                             \
        if (find_loan(fd, &loan) && loan.is_cache_file) put_back_if_unchanged(&loan); \
        return NEXT(name)(fd);                                                        \
    }
HOOK_SYNC(fsync)
HOOK_SYNC(fdatasync)

/* Of its folder, which is there even if the file is not. */
static const char *folder_of_loan(int fd, char path[PATH_BYTES]) {
    struct loan loan;
    if (!find_loan(fd, &loan)) return NULL;
    const struct view *view = loan.found.view;
    bool is_on_root =
        !loan.is_cache_file || loan.found.record->device == view->header->source_device;
    if (is_on_root || view->is_on_mount || !path_of_record(&loan.found, path)) return view->root;
    *strrchr(path, '/') = 0;
    return path;
}

#define HOOK_SPACE(name, by_path, type)                             \
    HOOK(int, name, int fd, type *out) {                            \
        char path[PATH_BYTES];                                      \
        const char *folder = folder_of_loan(fd, path);              \
        return folder ? by_path(folder, out) : NEXT(name)(fd, out); \
    }
HOOK_SPACE(fstatfs, statfs, struct statfs)
HOOK_SPACE(fstatfs64, statfs, struct statfs)
HOOK_SPACE(fstatvfs, statvfs, struct statvfs)
HOOK_SPACE(fstatvfs64, statvfs, struct statvfs)

/* /dev/stdin is a link to a link, and stays one. */
static ssize_t link_text(ssize_t length, const char *path, char *text, size_t size) {
    if (length <= 0 || *text != '/' || !may_name_a_loan(path) || !strstr(path, "/fd/"))
        return length;
    char real[PATH_BYTES];
    if (!find_loan_behind(path, real) || !*real) return length;
    length = strnlen(real, size);
    memcpy(text, real, length);
    return length;
}

HOOK(ssize_t, readlink, const char *path, char *text, size_t size) {
    return link_text(
        NEXT_OR(readlink, (path, text, size), SYS(readlinkat, AT_FDCWD, path, text, size)), path,
        text, size);
}

HOOK(ssize_t, readlinkat, int folder, const char *path, char *text, size_t size) {
    return link_text(NEXT(readlinkat)(folder, path, text, size), path, text, size);
}

/* Before glibc 2.36, dlsym finds the oldest version of this, which refuses to allocate. */
HOOK(char *, realpath, const char *path, char *out) {
    LEAD_BACK(path);
    if (out) return NEXT(realpath)(path, out);
    char found[PATH_BYTES];
    return NEXT(realpath)(path, found) ? strdup(found) : NULL;
}

HOOK(char *, __realpath_chk, const char *path, char *out, size_t room) {
    LEAD_BACK(path);
    return NEXT(__realpath_chk)(path, out, room);
}

HOOK(char *, canonicalize_file_name, const char *path) { return hook_realpath(path, NULL); }
