/* Reads and locks. Unless a read meets the end of a file, it costs a comparison more. */
#include "hooks.h"

#include <stdarg.h>
#include <stdio.h>
#include <sys/uio.h>
#include <wchar.h>

#include "locks.h"

#define READ(call)                                         \
    catch_up(fd);                                          \
    ssize_t length = call;                                 \
    if (length > 0) note_progress(fd);                     \
    int verdict = length || !size ? 0 : follow_at_end(fd); \
    return verdict > 0 ? call : verdict ? with_errno(verdict) : length

HOOK(ssize_t, read, int fd, void *buffer, size_t size) {
    READ(NEXT_OR(read, (fd, buffer, size), SYS(read, fd, buffer, size)));
}

#define HOOK_READ(name, arguments, ...) \
    HOOK(ssize_t, name, __VA_ARGS__) { READ(NEXT(name) arguments); }
HOOK_READ(__read_chk, (fd, buffer, size, room), int fd, void *buffer, size_t size, size_t room)
HOOK_READ(readv, (fd, parts, size), int fd, const struct iovec *parts, int size)
HOOK_READ(splice, (fd, at, out, out_at, size, flags), int fd, off_t *at, int out, off_t *out_at,
          size_t size, unsigned flags)
#define HOOK_READS_AT(pread, preadv, sendfile)                                                  \
    HOOK_READ(pread, (fd, buffer, size, at), int fd, void *buffer, size_t size, off_t at)       \
    HOOK_READ(__##pread##_chk, (fd, buffer, size, at, room), int fd, void *buffer, size_t size, \
              off_t at, size_t room)                                                            \
    HOOK_READ(preadv, (fd, parts, size, at), int fd, const struct iovec *parts, int size,       \
              off_t at)                                                                         \
    HOOK_READ(sendfile, (out, fd, at, size), int out, int fd, off_t *at, size_t size)
HOOK_READS_AT(pread, preadv, sendfile)
HOOK_READS_AT(pread64, preadv64, sendfile64)

/* A program that looks whether libc has one of the newer calls finds ours. */
#define HOOK_READ_WITH_FLAGS(name)                                                          \
    HOOK(ssize_t, name, int fd, const struct iovec *parts, int size, off_t at, int flags) { \
        READ(NEXT_OR(name, (fd, parts, size, at, flags),                                    \
                     SYS(preadv2, fd, parts, size, at, 0, flags)));                         \
    }
HOOK_READ_WITH_FLAGS(preadv2)
HOOK_READ_WITH_FLAGS(preadv64v2)

/* Within the source it must not fail as one between two file systems does. */
static bool goes_back_to_copy(int fd, int out) {
    struct loan loan;
    struct identity target;
    if (errno != EXDEV || !find_loan(fd, &loan) || !identify(out, &target)) return false;
    const struct view *view = loan.found.view;
    if (target.device !=
        (view->is_on_mount ? view->header->mount_device : view->header->source_device))
        return false;
    put_back_if_unchanged(&loan);
    return true;
}

HOOK(ssize_t, copy_file_range, int fd, off_t *at, int out, off_t *out_at, size_t size,
     unsigned flags) {
    catch_up(fd);
#define COPY                                                     \
    NEXT_OR(copy_file_range, (fd, at, out, out_at, size, flags), \
            SYS(copy_file_range, fd, at, out, out_at, size, flags))
    ssize_t length = COPY;
    bool is_due_again =
        length < 0 ? goes_back_to_copy(fd, out) : !length && size && follow_at_end(fd) > 0;
    return is_due_again ? COPY : length;
}

#define HOOK_SEEK(name)                                   \
    HOOK(off_t, name, int fd, off_t offset, int whence) { \
        catch_up(fd);                                     \
        if (whence == SEEK_END) follow_at_end(fd);        \
        return NEXT(name)(fd, offset, whence);            \
    }
HOOK_SEEK(lseek)
HOOK_SEEK(lseek64)

/* -1 for a stream in memory. */
static int descriptor_of(FILE *stream) {
    int before = errno;
    int fd = fileno(stream);
    errno = before;
    return fd;
}

static void catch_up_stream(FILE *stream) {
    if (count_alerts()) catch_up(descriptor_of(stream));
}

/* libc reads a stream by calls that no hook sees. But the end of a stream is final until it is
 * cleared, so each reader that waits for more comes by one of these. */
static void follow_stream(FILE *stream, bool seeks_end) {
    catch_up_stream(stream);
    if (view_count && (seeks_end || feof(stream))) follow_at_end(descriptor_of(stream));
}

/* It has no result, so a descriptor that cannot be read carries the error. */
static void before_clearing(FILE *stream) {
    catch_up_stream(stream);
    if (!view_count || !feof(stream) || follow_at_end(descriptor_of(stream)) >= 0) return;
    SCOPED int unreadable = open_file("/", O_PATH);
    SYS(dup3, unreadable, fileno(stream), O_CLOEXEC);
}

HOOK(void, clearerr, FILE *stream) {
    before_clearing(stream);
    NEXT(clearerr)(stream);
}

HOOK(void, clearerr_unlocked, FILE *stream) {
    before_clearing(stream);
    NEXT(clearerr_unlocked)(stream);
}

HOOK(void, rewind, FILE *stream) {
    follow_stream(stream, false);
    NEXT(rewind)(stream);
}

#define HOOK_STREAM_SEEK(name)                                \
    HOOK(int, name, FILE *stream, off_t offset, int whence) { \
        follow_stream(stream, whence == SEEK_END);            \
        return NEXT(name)(stream, offset, whence);            \
    }
HOOK_STREAM_SEEK(fseek)
HOOK_STREAM_SEEK(fseeko)
HOOK_STREAM_SEEK(fseeko64)

#define HOOK_STREAM_READ(type, name, arguments, ...) \
    HOOK(type, name, __VA_ARGS__) {                  \
        catch_up_stream(stream);                     \
        return NEXT(name) arguments;                 \
    }
#define HOOK_STREAM_READS(suffix)                                                                  \
    HOOK_STREAM_READ(size_t, fread##suffix, (buffer, size, count, stream), void *buffer,           \
                     size_t size, size_t count, FILE *stream)                                      \
    HOOK_STREAM_READ(size_t, __fread##suffix##_chk, (buffer, room, size, count, stream),           \
                     void *buffer, size_t room, size_t size, size_t count, FILE *stream)           \
    HOOK_STREAM_READ(char *, fgets##suffix, (line, size, stream), char *line, int size,            \
                     FILE *stream)                                                                 \
    HOOK_STREAM_READ(char *, __fgets##suffix##_chk, (line, room, size, stream), char *line,        \
                     size_t room, int size, FILE *stream)                                          \
    HOOK_STREAM_READ(int, getc##suffix, (stream), FILE *stream)                                    \
    HOOK_STREAM_READ(int, fgetc##suffix, (stream), FILE *stream)
HOOK_STREAM_READS()
HOOK_STREAM_READS(_unlocked)
HOOK_STREAM_READ(int, _IO_getc, (stream), FILE *stream) /* getc, before glibc 2.28 */
HOOK_STREAM_READ(int, __uflow, (stream), FILE *stream)  /* an inlined getc_unlocked */
HOOK_STREAM_READ(wint_t, getwc, (stream), FILE *stream)
HOOK_STREAM_READ(wint_t, fgetwc, (stream), FILE *stream)
HOOK_STREAM_READ(wchar_t *, fgetws, (line, size, stream), wchar_t *line, int size, FILE *stream)
HOOK_STREAM_READ(ssize_t, getdelim, (line, size, end, stream), char **line, size_t *size, int end,
                 FILE *stream)
HOOK_STREAM_READ(ssize_t, getline, (line, size, stream), char **line, size_t *size, FILE *stream)
HOOK_STREAM_READ(ssize_t, __getdelim, (line, size, end, stream), char **line, size_t *size, int end,
                 FILE *stream)

#define HOOK_SCANS(prefix)                                                                      \
    HOOK_STREAM_READ(int, prefix##vfscanf, (stream, format, rest), FILE *stream,                \
                     const char *format, va_list rest)                                          \
    HOOK(int, prefix##fscanf, FILE *stream, const char *format, ...) {                          \
        va_list rest;                                                                           \
        va_start(rest, format);                                                                 \
        catch_up_stream(stream);                                                                \
        int count = NEXT(prefix##vfscanf)(stream, format, rest);                                \
        va_end(rest);                                                                           \
        return count;                                                                           \
    }
HOOK_SCANS()
HOOK_SCANS(__isoc99_)
HOOK_SCANS(__isoc23_)

/* Its caller will look once for each event, and not again after the TTL. */
HOOK(int, inotify_add_watch, int fd, const char *path, uint32_t mask) {
    struct identity identity;
    LEAD_BACK(path);
    if (view_count && path && identify_at(AT_FDCWD, path, 0, &identity) && S_ISREG(identity.mode))
        put_back_all(identity.ino);
    return NEXT(inotify_add_watch)(fd, path, mask);
}

static int copied(int fd) {
    if (fd >= 0 && view_count) forget_use(fd);
    return fd;
}

HOOK(int, dup, int fd) { return copied(NEXT_OR(dup, (fd), SYS(dup, fd))); }
HOOK(int, dup2, int fd, int to) { return copied(NEXT(dup2)(fd, to)); }
HOOK(int, dup3, int fd, int to, int flags) { return copied(NEXT(dup3)(fd, to, flags)); }

HOOK(int, flock, int fd, int operation) {
    int error = before_flock(fd, operation);
    return error ? with_errno(error) : after_lock(NEXT(flock)(fd, operation), fd);
}

static bool is_about_locks(int command) {
    return command == F_GETLK || command == F_SETLK || command == F_SETLKW ||
           command == F_SETLEASE || command == F_OFD_GETLK || command == F_OFD_SETLK ||
           command == F_OFD_SETLKW;
}

static bool unlocks_all(int command, const struct flock *range) {
    return (command == F_SETLK || command == F_SETLKW) && range->l_type == F_UNLCK &&
           range->l_whence == SEEK_SET && !range->l_start && !range->l_len;
}

enum { FCNTL = SYS_fcntl };
#define HOOK_RANGE_LOCKS(fcntl, lockf)                                         \
    HOOK(int, fcntl, int fd, int command, ...) {                               \
        va_list rest;                                                          \
        va_start(rest, command);                                               \
        void *argument = va_arg(rest, void *);                                 \
        va_end(rest);                                                          \
        int error = is_about_locks(command) ? before_range_lock(fd) : 0;       \
        if (error) return with_errno(error);                                   \
        int result = NEXT_OR(fcntl, (fd, command, argument),                   \
                             SYS_WITH(FCNTL, fd, command, argument, 0, 0, 0)); \
        if (!result && unlocks_all(command, argument)) note_range_unlock(fd);  \
        if (is_about_locks(command)) return after_lock(result, fd);            \
        bool copies = command == F_DUPFD || command == F_DUPFD_CLOEXEC;        \
        return copies ? copied(result) : result;                               \
    }                                                                          \
    HOOK(int, lockf, int fd, int command, off_t length) {                      \
        int error = before_range_lock(fd);                                     \
        if (error) return with_errno(error);                                   \
        int result = NEXT(lockf)(fd, command, length);                         \
        bool is_unlock = !result && command == F_ULOCK && !length;             \
        if (is_unlock && !SYS(lseek, fd, 0, SEEK_CUR)) note_range_unlock(fd);  \
        return after_lock(result, fd);                                         \
    }
HOOK_RANGE_LOCKS(fcntl, lockf)
HOOK_RANGE_LOCKS(fcntl64, lockf64)
