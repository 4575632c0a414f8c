/* A FUSE mirror that can take a new tree, and stores and checks nothing. It makes only the calls
 * that a job's own requests need, so it shows what FUSE itself costs a writer.
 * Usage: bare_writer FOLDER MOUNTPOINT */
#define _GNU_SOURCE
#define FUSE_USE_VERSION 312
#include <errno.h>
#include <fcntl.h>
#include <fuse_lowlevel.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define FOREVER 1e9

/* A node's id is its address. Its attributes are never asked for again. */
struct node { char *path; struct stat found; };
static struct node root;

static struct node *node_of(fuse_ino_t id) { return id == FUSE_ROOT_ID ? &root : (struct node *)id; }

static struct node *new_node(fuse_ino_t parent, const char *name) {
    struct node *node = malloc(sizeof *node);
    if (!node || asprintf(&node->path, "%s/%s", node_of(parent)->path, name) < 0) abort();
    return node;
}

static void reply_entry(fuse_req_t req, struct node *node, int failed, struct fuse_file_info *file) {
    struct fuse_entry_param entry = {.ino = (fuse_ino_t)node, .attr_timeout = FOREVER, .entry_timeout = FOREVER};
    if (failed || stat(node->path, &node->found)) {
        fuse_reply_err(req, errno);
        free(node->path);
        free(node);
        return;
    }
    entry.attr = node->found;
    if (file) fuse_reply_create(req, &entry, file);
    else fuse_reply_entry(req, &entry);
}

static void on_init(void *unused, struct fuse_conn_info *conn) {
    (void)unused;
    conn->want &= ~(FUSE_CAP_AUTO_INVAL_DATA | FUSE_CAP_SPLICE_READ);
    conn->max_write = 1 << 20;
}

static void on_lookup(fuse_req_t req, fuse_ino_t parent, const char *name) {
    reply_entry(req, new_node(parent, name), 0, NULL);
}

static void on_getattr(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file) {
    (void)file;
    fuse_reply_attr(req, &node_of(id)->found, FOREVER);
}

/* Only the mtime, which is all that tar sets for a plain user. */
static void on_setattr(fuse_req_t req, fuse_ino_t id, struct stat *to, int set, struct fuse_file_info *file) {
    struct node *node = node_of(id);
    struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, to->st_mtim};
    if (!(set & FUSE_SET_ATTR_MTIME)) return on_getattr(req, id, file);
    if (utimensat(AT_FDCWD, node->path, times, 0) || stat(node->path, &node->found)) fuse_reply_err(req, errno);
    else on_getattr(req, id, file);
}

static void on_mkdir(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode) {
    struct node *node = new_node(parent, name);
    reply_entry(req, node, mkdir(node->path, mode), NULL);
}

static void on_create(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode, struct fuse_file_info *file) {
    struct node *node = new_node(parent, name);
    int fd = open(node->path, file->flags, mode);
    file->fh = fd;
    reply_entry(req, node, fd < 0, file);
}

static void on_write(fuse_req_t req, fuse_ino_t id, const char *data, size_t size, off_t at, struct fuse_file_info *file) {
    (void)id;
    ssize_t done = pwrite(file->fh, data, size, at);
    if (done < 0) fuse_reply_err(req, errno);
    else fuse_reply_write(req, done);
}

static void on_flush(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file) {
    (void)id;
    fuse_reply_err(req, close(dup(file->fh)) ? errno : 0);
}

static void on_release(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file) {
    (void)id;
    close(file->fh);
    fuse_reply_err(req, 0);
}

int main(int argc, char **argv) {
    if (argc != 3 || stat(root.path = argv[1], &root.found)) return 2;
    struct fuse_lowlevel_ops operations = {.init = on_init, .lookup = on_lookup, .getattr = on_getattr,
        .setattr = on_setattr, .mkdir = on_mkdir, .create = on_create, .write = on_write,
        .flush = on_flush, .release = on_release};
    char *options[] = {argv[0], "-oallow_other"};
    struct fuse_args args = FUSE_ARGS_INIT(2, options);
    struct fuse_session *session = fuse_session_new(&args, &operations, sizeof operations, NULL);
    if (!session || fuse_session_mount(session, argv[2])) return 1;
    return fuse_session_loop_mt(session, fuse_loop_cfg_create()) != 0;
}
