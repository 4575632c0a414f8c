/* The files that the kernel knows. A node follows its file through renames in the backing folder. */
#include "slowfs.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/resource.h>
#include <unistd.h>

enum { HANDLE_BYTES = 32 };

struct node {
    int fd; /* -1 when descriptors are scarce: then the file is opened by handle for each request */
    uint64_t lookups;
    ino_t made_up;
    atomic_bool is_dirty;
    struct {
        dev_t dev;
        ino_t ino;
        _Alignas(struct file_handle) char handle[sizeof(struct file_handle) + HANDLE_BYTES];
    } key;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *nodes;
static int root_fd;
static dev_t root_dev;
static long spare_fds;
static ino_t last_made_up;

int open_root(const char *path) {
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    spare_fds = files.rlim_max / 4;
    /* Once there are threads, each doubling of the table of descriptors would stall all of them. */
    close(fcntl(STDERR_FILENO, F_DUPFD, spare_fds < 1 << 16 ? spare_fds : 1 << 16));
    struct stat attr;
    if ((root_fd = open(path, O_RDONLY | O_DIRECTORY)) < 0 || fstat(root_fd, &attr)) return -1;
    root_dev = attr.st_dev;
    last_made_up = (ino_t)getpid() << 32;
    return root_fd;
}

int node_fd(fuse_ino_t ino) {
    static __thread int borrowed = -1;
    struct node *node = (struct node *)ino;
    if (ino == FUSE_ROOT_ID) return root_fd;
    if (node->fd >= 0) return node->fd;
    close(borrowed);
    uid_t caller = setfsuid(0);
    borrowed = open_by_handle_at(root_fd, (struct file_handle *)node->key.handle, O_PATH);
    setfsuid(caller);
    return borrowed;
}

static int compare(const void *left, const void *right) {
    const struct node *a = left, *b = right;
    return memcmp(&a->key, &b->key, sizeof a->key);
}

int remember(int fd, struct fuse_entry_param *entry) {
    *entry = (struct fuse_entry_param){.attr_timeout = attr_timeout, .entry_timeout = attr_timeout};
    if (fd < 0) return -1;
    if (fstat(fd, &entry->attr)) return close(fd), -1;
    struct node *new = calloc(1, sizeof *new);
    new->key.dev = entry->attr.st_dev;
    new->key.ino = entry->attr.st_ino;
    struct file_handle *handle = (struct file_handle *)new->key.handle;
    handle->handle_bytes = HANDLE_BYTES;
    bool can_reopen = !name_to_handle_at(fd, "", handle, &(int){0}, AT_EMPTY_PATH) && !geteuid() &&
                      S_ISREG(entry->attr.st_mode) && entry->attr.st_dev == root_dev;

    pthread_mutex_lock(&lock);
    struct node *node = *(struct node **)tsearch(new, &nodes, compare);
    bool keep = node == new && (spare_fds > 0 || !can_reopen);
    new->fd = keep ? fd : -1;
    spare_fds -= keep;
    if (!node->lookups++) node->made_up = ++last_made_up;
    pthread_mutex_unlock(&lock);

    if (!keep) close(fd);
    if (node != new) free(new);
    entry->ino = (fuse_ino_t)node;
    present(entry->ino, &entry->attr);
    return 0;
}

bool note_dirty(fuse_ino_t ino, bool is_dirty) {
    return ino != FUSE_ROOT_ID && atomic_exchange(&((struct node *)ino)->is_dirty, is_dirty);
}

void present(fuse_ino_t ino, struct stat *attr) {
    if (traits.made_up_inodes && ino != FUSE_ROOT_ID) attr->st_ino = ((struct node *)ino)->made_up;
    attr->st_atime += traits.clock_ahead;
    attr->st_mtime += traits.clock_ahead;
    attr->st_ctime += traits.clock_ahead;
}

void forget(fuse_ino_t ino, uint64_t lookups) {
    if (ino == FUSE_ROOT_ID) return;
    struct node *node = (struct node *)ino;
    pthread_mutex_lock(&lock);
    bool last = !(node->lookups -= lookups);
    if (last) tdelete(node, &nodes, compare), spare_fds += node->fd >= 0;
    pthread_mutex_unlock(&lock);
    if (last) close(node->fd), free(node);
}
