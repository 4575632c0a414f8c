/* A lock on a cache file would exclude nobody, so the real file is put back first. */
#pragma once
#include "loans.h"

/* Whether this process may have an fcntl lock on an inode. */
bool has_range_lock(uint64_t ino);
/* Whether it may have one on a file that the job writes to through the mount. No system call. */
bool may_lock_beside_mount_writers(void);
/* To the end of its scope, other threads wait with their fcntl locks on the inode, which a swap
 * would end. Ask `has_range_lock` after this. */
#define SWAPPING(ino) __attribute__((cleanup(end_swap))) _Atomic unsigned *swap = begin_swap(ino)
_Atomic unsigned *begin_swap(uint64_t ino);
void end_swap(_Atomic unsigned **count);
/* Each returns 0 if the lock call may go ahead, or a negative errno. */
int before_range_lock(int fd);
int before_flock(int fd, int operation);
/* Takes and returns the lock call's result. The holder's opens then ask the source. */
int after_lock(int result, int fd);
