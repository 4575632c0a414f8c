/* Opens, and changes to names. */
#include "hooks.h"

#include <stdarg.h>
#include <stdio.h>

extern struct next __start_next_functions[] __attribute__((visibility("hidden")));
extern struct next __stop_next_functions[] __attribute__((visibility("hidden")));
_Atomic bool hooks_are_ready;

__attribute__((constructor)) static void start(void) {
    int before = errno;
    for (struct next *next = __start_next_functions; next < __stop_next_functions; next++)
        next_function(next);
    dlerror(); /* of the functions that this libc lacks */
    hooks_are_ready = true;
    views_attach();
    errno = before;
}

static bool only_reads(int flags) { return !(flags & (O_ACCMODE | O_TRUNC | O_CREAT)); }

/* Returns the time. */
static int64_t open_begins(int folder, const char *path, int flags) {
    if (!view_count || !path) return 0;
    if (flags & O_TRUNC) before_emptying(folder, path);
    return clock_nanos(CLOCK_MONOTONIC);
}

/* A file that has lost its last name is still read through /proc/self/fd. */
#define OPEN(name, folder, arguments)                                                         \
    const char *given = path;                                                                 \
    LEAD_BACK(path);                                                                          \
    if (path != given && (flags & O_NOFOLLOW || (!*path && only_reads(flags)))) path = given; \
    int fd = view_count && path ? open_by_path(folder, path, flags) : -1;                     \
    if (fd >= 0) return fd;                                                                   \
    int64_t began = open_begins(folder, path, flags);                                         \
    fd = NEXT_OR(name, arguments, SYS(openat, folder, path, flags, mode));                    \
    if (fd >= 0 && view_count) divert(fd, NULL, folder, path, flags, began);                  \
    return fd

#define TAKE_MODE                                              \
    mode_t mode = 0;                                           \
    if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE) { \
        va_list rest;                                          \
        va_start(rest, flags);                                 \
        mode = va_arg(rest, mode_t);                           \
        va_end(rest);                                          \
    }

#define HOOK_OPENS(open, openat, creat)                                  \
    HOOK(int, open, const char *path, int flags, ...) {                  \
        TAKE_MODE                                                        \
        OPEN(open, AT_FDCWD, (path, flags, mode));                       \
    }                                                                    \
    HOOK(int, openat, int folder, const char *path, int flags, ...) {    \
        TAKE_MODE                                                        \
        OPEN(openat, folder, (folder, path, flags, mode));               \
    }                                                                    \
    HOOK(int, __##open##_2, const char *path, int flags) {               \
        mode_t mode = 0;                                                 \
        OPEN(__##open##_2, AT_FDCWD, (path, flags));                     \
    }                                                                    \
    HOOK(int, __##openat##_2, int folder, const char *path, int flags) { \
        mode_t mode = 0;                                                 \
        OPEN(__##openat##_2, folder, (folder, path, flags));             \
    }                                                                    \
    HOOK(int, creat, const char *path, mode_t mode) {                    \
        int flags = O_WRONLY | O_CREAT | O_TRUNC;                        \
        OPEN(creat, AT_FDCWD, (path, mode));                             \
    }
HOOK_OPENS(open, openat, creat)
HOOK_OPENS(open64, openat64, creat64)

static int flags_of(const char *mode) {
    int flags = *mode == 'r' ? O_RDONLY : O_WRONLY | O_CREAT | (*mode == 'a' ? O_APPEND : O_TRUNC);
    for (; *mode && *mode != ','; mode++) {
        if (*mode == '+') flags = (flags & ~O_ACCMODE) | O_RDWR;
        if (*mode == 'e') flags |= O_CLOEXEC;
        if (*mode == 'x') flags |= O_EXCL;
    }
    return flags;
}

/* libc opens a stream's file by a call that no hook sees. */
static FILE *diverted(FILE *stream, const char *path, int flags, int64_t began) {
    if (!stream || !view_count || !path) return stream;
    int fd = fileno(stream);
    long offset = flags & O_APPEND ? SYS(lseek, fd, 0, SEEK_CUR) : 0;
    divert(fd, stream, AT_FDCWD, path, flags, began);
    if (offset > 0) SYS(lseek, fd, offset, SEEK_SET);
    return stream;
}

static FILE *stream_by_path(const char *path, const char *mode) {
    bool is_plain = *mode && strchr("rwa", *mode) && !strchr(mode, ',');
    int fd = view_count && path && is_plain ? open_by_path(AT_FDCWD, path, flags_of(mode)) : -1;
    if (fd >= 0 && *mode == 'a' && !strchr(mode, '+')) SYS(lseek, fd, 0, SEEK_END);
    FILE *stream = fd < 0 ? NULL : fdopen(fd, mode);
    if (!stream) close_file(&fd);
    return stream;
}

#define HOOK_STREAMS(fopen, freopen)                                                 \
    HOOK(FILE *, fopen, const char *path, const char *mode) {                        \
        const char *given = path;                                                    \
        LEAD_BACK(path);                                                             \
        if (path != given && !*path && only_reads(flags_of(mode))) path = given;     \
        FILE *stream = stream_by_path(path, mode);                                   \
        if (stream) return stream;                                                   \
        int64_t began = open_begins(AT_FDCWD, path, flags_of(mode));                 \
        return diverted(NEXT(fopen)(path, mode), path, flags_of(mode), began);       \
    }                                                                                \
    HOOK(FILE *, freopen, const char *path, const char *mode, FILE *stream) {        \
        struct loan loan; /* with no path, libc opens /proc/self/fd */               \
        int error = !path && find_loan(fileno(stream), &loan) ? put_back(&loan) : 0; \
        if (error && !only_reads(flags_of(mode))) path = "";                         \
        LEAD_BACK(path);                                                             \
        int64_t began = open_begins(AT_FDCWD, path, flags_of(mode));                 \
        stream = NEXT(freopen)(path, mode, stream);                                  \
        return diverted(stream, path ? path : "", flags_of(mode), began);            \
    }
HOOK_STREAMS(fopen, freopen)
HOOK_STREAMS(fopen64, freopen64)

/* The descriptor is its caller's to keep, so readers must know that the file has a writer. */
static int made(int fd, const char *path) {
    if (fd >= 0 && view_count) divert(fd, NULL, AT_FDCWD, path, O_RDWR | O_CREAT | O_EXCL, 0);
    return fd;
}
#define HOOK_TEMPORARY(name, arguments, ...) \
    HOOK(int, name, char *path, ##__VA_ARGS__) { return made(NEXT(name) arguments, path); }
HOOK_TEMPORARY(mkstemp, (path))
HOOK_TEMPORARY(mkstemp64, (path))
HOOK_TEMPORARY(mkostemp, (path, flags), int flags)
HOOK_TEMPORARY(mkostemp64, (path, flags), int flags)

static int renamed(int result, int folder, const char *path, int new_folder, const char *new_path) {
    if (!result && view_count) note_renamed(folder, path, new_folder, new_path);
    return result;
}

#define CHANGE_NAME(call, folder, path, new_folder, new_path)                   \
    int result, tries = 0;                                                      \
    const char *target = new_path;                                              \
    while ((result = call) && view_count &&                                     \
           (waits_for_daemon(errno, folder, path, &tries) ||                    \
            (target && waits_for_daemon(errno, new_folder, target, &tries)))) { \
    }                                                                           \
    return renamed(result, folder, path, new_folder, target)

HOOK(int, unlink, const char *path) { CHANGE_NAME(NEXT(unlink)(path), AT_FDCWD, path, 0, NULL); }
HOOK(int, remove, const char *path) { CHANGE_NAME(NEXT(remove)(path), AT_FDCWD, path, 0, NULL); }
HOOK(int, rmdir, const char *path) { CHANGE_NAME(NEXT(rmdir)(path), AT_FDCWD, path, 0, NULL); }

HOOK(int, unlinkat, int folder, const char *path, int flags) {
    CHANGE_NAME(NEXT(unlinkat)(folder, path, flags), folder, path, 0, NULL);
}

HOOK(int, rename, const char *old, const char *new) {
    CHANGE_NAME(NEXT(rename)(old, new), AT_FDCWD, old, AT_FDCWD, new);
}

HOOK(int, renameat, int folder, const char *old, int new_folder, const char *new) {
    CHANGE_NAME(NEXT(renameat)(folder, old, new_folder, new), folder, old, new_folder, new);
}

HOOK(int, renameat2, int folder, const char *old, int new_folder, const char *new, unsigned flags) {
    CHANGE_NAME(NEXT_OR(renameat2, (folder, old, new_folder, new, flags),
                        SYS(renameat2, folder, old, new_folder, new, flags)),
                folder, old, new_folder, new);
}

HOOK(int, linkat, int folder, const char *path, int new_folder, const char *new, int flags) {
    struct loan loan;
    char real[PATH_BYTES];
    if (view_count && flags & AT_EMPTY_PATH && path && !*path && find_loan(folder, &loan)) {
        if (real_path(&loan, real)) return with_errno(-ENOENT);
        path = real;
        flags = 0;
    } else if (flags & AT_SYMLINK_FOLLOW && may_name_a_loan(path) && find_loan_behind(path, real)) {
        path = real;
    }
    int result = NEXT(linkat)(folder, path, new_folder, new, flags);
    return changed(result, new_folder, new, AT_SYMLINK_NOFOLLOW);
}

HOOK(int, link, const char *path, const char *new) {
    return changed(NEXT(link)(path, new), AT_FDCWD, new, AT_SYMLINK_NOFOLLOW);
}

#define HOOK_TRUNCATE(name)                                               \
    HOOK(int, name, const char *path, off_t size) {                       \
        LEAD_BACK(path);                                                  \
        if (view_count && path) before_emptying(AT_FDCWD, path);          \
        bool is_done = view_count && truncate_on_mount(path, size);       \
        int result = is_done ? 0 : NEXT(name)(path, size);                \
        if (!result && view_count) note_changed(AT_FDCWD, path, 0, true); \
        return result;                                                    \
    }
HOOK_TRUNCATE(truncate)
HOOK_TRUNCATE(truncate64)
