/* LMDB's lock file names the last commit, so it must be where its database is read.
 *
 * A reader that maps a cache file and shares the real lock file would turn to the commit before its
 * own as soon as anybody outside the job had made another. So beside a diverted database the lock
 * file is the mount's, which keeps outside users apart: see quirks/lmdb.py. If those are there
 * first, both files stay on the source.
 */
#pragma once
#include "loans.h"

/* If an open is like that of a lock file, the inode of its database; else 0. */
uint64_t database_of(char path[PATH_BYTES], int flags);
bool lock_file_suits_mount(struct view *, int fd, uint64_t database);
/* The lock file has been placed. LMDB maps its database only afterwards. */
void join_lock_file(struct view *, uint64_t database, bool is_on_mount);
