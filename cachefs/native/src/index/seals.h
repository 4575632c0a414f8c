/* The seals of cache files, which cache/seals.py explains. All of these may wait for the disk. */
#pragma once
#include "../common.h"

#include <sys/stat.h>

/* One of our own changes under way, which leaves the seal open. Its maker owns it, and must keep it
 * in place from its beginning to its end. The lock of its inode guards `next`. */
struct change { int fd; dev_t device; ino_t inode; bool was_sealed; struct change *next; };

/* These return 0 or an errno. */
int seal(int fd);
int seal_begin_change(struct change *, int fd);
int seal_end_change(struct change *);
int seal_check(int fd); /* EBADMSG if another program has changed the file */

bool is_sealed(const struct stat *); /* not so during a change of ours */
