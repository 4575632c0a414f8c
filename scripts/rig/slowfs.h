/* What the mirror (slowfs.c) asks of its nodes, the link, the traits and the locks. */
#define _GNU_SOURCE
#define FUSE_USE_VERSION 312
#include <fuse_lowlevel.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>

/* In the order of OPS and Counters in slow.py. */
enum op {
    LOOKUP, GETATTR, OPEN, READ, WRITE, READDIR, FLUSH, FSYNC, CREATE, SETATTR, MKDIR, UNLINK,
    RMDIR, RENAME, LINK, SYMLINK, READLINK, XATTR, ACCESS, STATFS, SEEK, LOCK, COPY
};
enum counter {
    READ_BYTES, WRITTEN_BYTES, READS, WRITES, OPENS, LOOKUPS, GETATTRS, READDIRS, FSYNCS,
    LOCKS, COPIED_BYTES, LATE_STAMPS, STAT_FLUSHES, CALLS, FAULTS, OPEN_FILES, COUNTERS
};

struct call {
    fuse_req_t req;
    enum op op;
    int fd;            /* the file, or the folder of `name` */
    const char *name;
    int target_fd;     /* with `target`: the new name of a rename */
    const char *target;
    off_t end;         /* of a read */
    bool no_trip;      /* a NAS client would not ask the server */
    int late_error;    /* to report once the request has been applied */
    char spellings[2][NAME_MAX + 1];
};

/* As Traits in slow.py. */
struct traits {
    int no_acls, ignore_case, made_up_inodes, server_locks, process_locks, server_copy;
    int no_readdirplus, clock_ahead;
    double stamp_delay;
};

#define PATH(fd) proc_path((char[32]){0}, fd)

static inline char *proc_path(char *path, int fd) {
    sprintf(path, "/proc/self/fd/%d", fd);
    return path;
}

extern atomic_llong counters[COUNTERS];
extern bool squash_root;
extern double attr_timeout;
extern struct traits traits;

int open_root(const char *path);
/* Good until this thread asks for another regular file's. -1: the file is gone. */
int node_fd(fuse_ino_t ino);
/* Count one lookup, and take over `fd`: an O_PATH descriptor, or -1. */
int remember(int fd, struct fuse_entry_param *entry);
void forget(fuse_ino_t ino, uint64_t lookups);
/* Set whether an NFS client would be holding writes to it. Returns whether it was. */
bool note_dirty(fuse_ino_t ino, bool is_dirty);
/* Turn the backing file's attributes into those that the client shows. */
void present(fuse_ino_t ino, struct stat *attr);

/* Take on the caller's identity, meet the faults and pay the latency. False: already answered. */
bool admit(struct call *call);
void round_trip(void);
void transfer(size_t bytes);
/* Whether reads of this file are to be cut short. `spend` uses one of the rule's turns. */
bool cuts_short(int fd, bool spend);
/* Obey slow.py's commands on stdin, and end the process when it closes. */
void *obey(void *backing_fd);

bool read_traits(const char *text);
bool is_unsupported(const char *xattr);
/* The name as the folder spells it. */
const char *stored_name(int folder_fd, const char *name, char room[NAME_MAX + 1]);
void stamp_later(int fd);

/* `command` is F_OFD_GETLK or F_OFD_SETLK. */
int record_lock(const struct call *call, fuse_ino_t ino, const struct fuse_file_info *fi,
                int command, struct flock *range);
bool is_locked_out(fuse_req_t req, const struct fuse_file_info *fi);
/* After a lock failed: pause, and say whether to try again. Any signal ends the wait. */
bool waits_on(fuse_req_t req);
/* The kernel sends no unlock: a process's locks end at any close, a description's at the last. */
void drop_record_locks(fuse_req_t req, fuse_ino_t ino, const struct fuse_file_info *fi,
                       bool last_close);
