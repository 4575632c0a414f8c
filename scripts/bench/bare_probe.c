/* The least that a FUSE cache can do for a warm file whose name has expired: one stat on the source,
 * and empty replies to its open and its release. Pages that the kernel lacks come from a local copy
 * of the folder, and nothing is checked.
 * Usage: bare_probe FOLDER COPY MOUNTPOINT */
#define _GNU_SOURCE
#define FUSE_USE_VERSION 312
#include <errno.h>
#include <fcntl.h>
#include <fuse_lowlevel.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define TTL 5.0
#define MOST_NODES (1 << 22)

/* A node's id is its place here, which the hash of its path leads to. */
static char *_Atomic paths[MOST_NODES];
static int source, copy;

static fuse_ino_t id_of(const char *path) {
    size_t hash = 0;
    for (const char *at = path; *at; at++) hash = (hash + *at) * 0x9E3779B97F4A7C15ull;
    for (size_t id = hash >> 42;; id = (id + 1) % MOST_NODES) {
        if (id <= FUSE_ROOT_ID) continue;
        char *none = NULL;
        if (!paths[id]) atomic_compare_exchange_strong(&paths[id], &none, strdup(path));
        if (!strcmp(paths[id], path)) return id;
    }
}

static void on_init(void *unused, struct fuse_conn_info *conn) {
    (void)unused;
    conn->want &= ~(FUSE_CAP_AUTO_INVAL_DATA | FUSE_CAP_SPLICE_READ);
}

static void on_lookup(fuse_req_t req, fuse_ino_t parent, const char *name) {
    char path[PATH_MAX];
    struct fuse_entry_param entry = {.attr_timeout = TTL, .entry_timeout = TTL};
    snprintf(path, sizeof path, "%s/%s", paths[parent], name);
    if (fstatat(source, path, &entry.attr, 0)) return (void)fuse_reply_err(req, errno);
    entry.ino = id_of(path);
    fuse_reply_entry(req, &entry);
}

static void on_getattr(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file) {
    (void)file;
    struct stat found;
    if (fstatat(source, paths[id], &found, 0)) fuse_reply_err(req, errno);
    else fuse_reply_attr(req, &found, TTL);
}

static void on_open(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *file) {
    (void)id;
    file->keep_cache = file->noflush = 1;
    fuse_reply_open(req, file);
}

static void on_read(fuse_req_t req, fuse_ino_t id, size_t size, off_t at, struct fuse_file_info *file) {
    (void)file;
    struct fuse_bufvec data = FUSE_BUFVEC_INIT(size);
    data.buf[0].flags = FUSE_BUF_IS_FD | FUSE_BUF_FD_SEEK;
    data.buf[0].fd = openat(copy, paths[id], O_RDONLY | O_NOATIME);
    data.buf[0].pos = at;
    fuse_reply_data(req, &data, 0);
    close(data.buf[0].fd);
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    source = open(argv[1], O_PATH);
    copy = open(argv[2], O_PATH);
    paths[FUSE_ROOT_ID] = ".";
    struct fuse_lowlevel_ops operations = {.init = on_init, .lookup = on_lookup, .open = on_open,
        .getattr = on_getattr, .read = on_read};
    char *options[] = {argv[0], "-oro,allow_other"};
    struct fuse_args args = FUSE_ARGS_INIT(2, options);
    struct fuse_session *session = fuse_session_new(&args, &operations, sizeof operations, NULL);
    if (!session || fuse_session_mount(session, argv[3])) return 1;
    return fuse_session_loop_mt(session, fuse_loop_cfg_create()) != 0;
}
