/* The least that a FUSE cache can do for a cold small file: read it whole at its open, answer reads
 * from memory, and write a copy at its close. Nothing expires, and nothing is hashed or recorded.
 * With CHECKS_STAMPS it makes sure that the bytes are of one version, as cachefs must.
 * Usage: bare_store FOLDER MOUNTPOINT. The copies go to the new folder MOUNTPOINT-store. */
#define _GNU_SOURCE
#define FUSE_USE_VERSION 312
#include <errno.h>
#include <fcntl.h>
#include <fuse_lowlevel.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define FOREVER 1e9
#ifndef CHECKS_STAMPS
#define CHECKS_STAMPS false
#endif

/* A node's id is its address. The kernel asks for each name once. */
struct node { char *path; struct stat found; };
static struct node root;
static int store;

static struct node *node_of(fuse_ino_t id) { return id == FUSE_ROOT_ID ? &root : (struct node *)id; }

static void on_init(void *unused, struct fuse_conn_info *conn) {
    (void)unused;
    conn->want &= ~(FUSE_CAP_AUTO_INVAL_DATA | FUSE_CAP_SPLICE_READ);
}

static void on_lookup(fuse_req_t req, fuse_ino_t parent, const char *name) {
    struct node *node = malloc(sizeof *node);
    if (!node || asprintf(&node->path, "%s/%s", node_of(parent)->path, name) < 0) abort();
    if (stat(node->path, &node->found)) return (void)fuse_reply_err(req, errno);
    struct fuse_entry_param entry = {(fuse_ino_t)node, 0, node->found, FOREVER, FOREVER};
    fuse_reply_entry(req, &entry);
}

static void on_getattr(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file) {
    (void)file;
    fuse_reply_attr(req, &node_of(id)->found, FOREVER);
}

static bool has_changed(int fd, const struct stat *before) {
    struct statx after;
    if (statx(fd, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &after)) return true;
    return after.stx_ctime.tv_sec != before->st_ctim.tv_sec ||
           after.stx_ctime.tv_nsec != before->st_ctim.tv_nsec;
}

static void on_open(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file) {
    struct node *node = node_of(id);
    char *data = malloc(node->found.st_size + 1);
    int fd = open(node->path, O_RDONLY | O_DIRECT);
    if (!data || read(fd, data, node->found.st_size) != node->found.st_size) abort();
    if (CHECKS_STAMPS && has_changed(fd, &node->found)) abort();
    close(fd);
    file->fh = (uint64_t)data;
    file->keep_cache = file->noflush = 1;
    fuse_reply_open(req, file);
}

static void on_read(fuse_req_t req, fuse_ino_t id, size_t size, off_t at, struct fuse_file_info *file) {
    size_t left = at < node_of(id)->found.st_size ? node_of(id)->found.st_size - at : 0;
    fuse_reply_buf(req, (char *)file->fh + at, size < left ? size : left);
}

static void on_release(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file) {
    char name[32];
    char *data = (char *)file->fh;
    fuse_reply_err(req, 0);
    snprintf(name, sizeof name, "%llx", (unsigned long long)id);
    int fd = openat(store, name, O_WRONLY | O_CREAT, 0600);
    if (write(fd, data, node_of(id)->found.st_size) < 0) abort();
    close(fd);
    free(data);
}

int main(int argc, char **argv) {
    char *folder;
    if (argc != 3 || stat(root.path = argv[1], &root.found)) return 2;
    if (asprintf(&folder, "%s-store", argv[2]) < 0 || mkdir(folder, 0700)) return 1;
    store = open(folder, O_PATH);
    struct fuse_lowlevel_ops operations = {.init = on_init, .lookup = on_lookup, .open = on_open,
        .getattr = on_getattr, .read = on_read, .release = on_release};
    char *options[] = {argv[0], "-oro,allow_other"};
    struct fuse_args args = FUSE_ARGS_INIT(2, options);
    struct fuse_session *session = fuse_session_new(&args, &operations, sizeof operations, NULL);
    if (!session || fuse_session_mount(session, argv[2])) return 1;
    return fuse_session_loop_mt(session, fuse_loop_cfg_create()) != 0;
}
