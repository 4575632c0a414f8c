/* The preload library, which hands a job's readers the cache file itself.
 *
 * What lies underneath is always right, so in any doubt it does nothing. It decides only what the
 * daemon's table leaves no time to ask. Its code runs inside any program, after a fork and in
 * signal handlers, so it has no malloc, no locks, no threads and no descriptor of its own. It needs
 * so little of libc that an older glibc or musl can load it.
 *
 *   system.h      system calls, made so that no hook sees them and errno stays
 *   views.c       the tables of the job's sources
 *   loans.c       descriptors that were diverted: knowing them, following changes, putting back
 *   opens.c       where a new descriptor goes
 *   changes.c     the job's own writes and renames
 *   locks.c       locks, which only the real file can take
 *   lmdb.c        where LMDB's lock file goes
 *   hook_*.c      the functions of libc that it stands in for
 */
#pragma once
#undef _FORTIFY_SOURCE
#include "../table/table.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#ifndef SYS_newfstatat /* a 32-bit machine, on which the library stays idle */
#define SYS_newfstatat SYS_fstatat64
#define SYS_mmap SYS_mmap2
#endif
#ifndef SYS_fadvise64 /* 32-bit ARM */
#define SYS_fadvise64 SYS_arm_fadvise64_64
#endif

/* Returns the result, or a negative errno. */
static inline long system_call(long number, long a, long b, long c, long d, long e, long f) {
#if defined(__x86_64__)
#define HAS_OWN_SYSTEM_CALL
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
#elif defined(__aarch64__)
#define HAS_OWN_SYSTEM_CALL
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e;
    register long x5 __asm__("x5") = f;
    __asm__ volatile("svc 0"
                     : "+r"(x0)
                     : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                     : "memory");
    return x0;
#else
    int before = errno;
    long result = syscall(number, a, b, c, d, e, f);
    if (result == -1) result = -errno;
    errno = before;
    return result;
#endif
}
#define SYS(name, ...) SYS_WITH(SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define SYS_WITH(number, a, b, c, d, e, f, ...) \
    system_call(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))

/* From such a result to libc's. */
static inline long with_errno(long result) {
    if (result >= 0 || result < -4095) return result;
    errno = -result;
    return -1;
}

static inline int open_file(const char *path, int flags) {
    return SYS(openat, AT_FDCWD, path, flags | O_CLOEXEC);
}

static inline void close_file(const int *fd) {
    if (*fd >= 0) SYS(close, *fd);
}
/* A descriptor that is closed when its block ends. */
#define SCOPED __attribute__((cleanup(close_file)))

/* A thread may have a stack of 16 KiB. So a function with a path on its stack keeps its own frame,
 * and anything larger takes a mapping until its block ends. The process keeps one for the next. */
#define OWN_FRAME __attribute__((noinline))
#define SCRATCH_BYTES TABLE_CHUNK
extern char *_Atomic spare_scratch;

static inline char *take_scratch(void) {
    char *spare = atomic_exchange(&spare_scratch, NULL);
    if (spare) return spare;
    int how = MAP_PRIVATE | MAP_ANONYMOUS;
    long mapped = SYS(mmap, 0, SCRATCH_BYTES, PROT_READ | PROT_WRITE, how, -1, 0);
    return mapped < 0 && mapped > -4096 ? NULL : (char *)mapped;
}

static inline void return_scratch(char *const *scratch) {
    char *other = *scratch ? atomic_exchange(&spare_scratch, *scratch) : NULL;
    if (other) SYS(munmap, other, SCRATCH_BYTES);
}
#define SCRATCH(name) __attribute__((cleanup(return_scratch))) char *name = take_scratch()

static inline void pause_for(long nanos) { SYS(nanosleep, &(struct timespec){.tv_nsec = nanos}); }

static inline int64_t nanos_of(struct timespec time) {
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

/* What a descriptor is, without the trip to a server that fstat may cost. */
struct identity {
    uint64_t device, ino;
    uint32_t mode;
};

static inline bool identify_at(int folder, const char *path, int flags, struct identity *found) {
    struct statx x;
    long error = SYS(statx, folder, path, flags | AT_STATX_DONT_SYNC, STATX_TYPE | STATX_INO, &x);
    if (!error)
        *found =
            (struct identity){makedev(x.stx_dev_major, x.stx_dev_minor), x.stx_ino, x.stx_mode};
    if (error != -ENOSYS && error != -EPERM) return !error;
    struct stat old; /* some containers' filters know no statx */
    if (SYS(newfstatat, folder, path, &old, flags)) return false;
    *found = (struct identity){old.st_dev, old.st_ino, old.st_mode};
    return true;
}

static inline bool identify(int fd, struct identity *found) {
    return fd >= 0 && identify_at(fd, "", AT_EMPTY_PATH, found);
}

/* Appends to a path in a buffer of PATH_BYTES. Each returns the new end, or NULL if it is full. */
static inline char *add_text(char *buffer, char *end, const char *text) {
    size_t length = strlen(text);
    if (!end || end + length >= buffer + PATH_BYTES) return NULL;
    return (char *)memcpy(end, text, length + 1) + length;
}

/* `end` must have room for 21 bytes. */
static inline char *add_number(char *end, uint64_t number, unsigned base) {
    if (number >= base) end = add_number(end, number / base, base);
    *end++ = "0123456789abcdef"[number % base];
    *end = 0;
    return end;
}

static inline bool starts_with(const char *text, const char *start) {
    return !strncmp(text, start, strlen(start));
}

/* What follows the folder `top` in a path, or NULL. */
static inline const char *below(const char *top, const char *path) {
    size_t length = strlen(top);
    return length && !strncmp(path, top, length) && path[length] == '/' ? path + length + 1 : NULL;
}

/* Where the kernel last saw a descriptor's file, with no symlinks. */
static inline bool path_of_descriptor(int fd, char path[PATH_BYTES]) {
    char link[48] = "/proc/self/fd/";
    add_number(link + strlen(link), fd, 10);
    long length = SYS(readlinkat, AT_FDCWD, link, path, PATH_BYTES);
    if (length <= 0 || length >= PATH_BYTES) return false;
    path[length] = 0;
    return true;
}

/* Reads a folder's entries. */
struct entry {
    uint64_t ino;
    int64_t offset;
    uint16_t length;
    uint8_t type;
    char name[];
};
struct listing {
    int fd;
    long at, end;
    _Alignas(8) char buffer[512];
};

static inline const struct entry *next_entry(struct listing *listing) {
    if (listing->at >= listing->end) {
        listing->at = 0;
        listing->end = SYS(getdents64, listing->fd, listing->buffer, sizeof listing->buffer);
        if (listing->end <= 0) return NULL;
    }
    const struct entry *entry = (const void *)(listing->buffer + listing->at);
    listing->at += entry->length;
    return entry;
}
