/* Reaching and examining files on the source, as system/syscalls.py does. All of these block. */
#pragma once
#include "../common.h"

/* It follows no symlink. Returns a descriptor, or -1. */
int open_beneath(int folder, const char *path, int flags);
/* The attributes of a name in a folder, or with an empty name of the descriptor itself.
 * `freshness` is one of AT_STATX_*. The file must be on `device`, which Python calls `number`.
 * Returns 0 or an errno, which is EXDEV for a file that only Python can describe. */
int examine(int folder, const char *name, int freshness, uint64_t device, uint16_t number,
            struct attributes *);
struct statx;
/* False if a time had to be cut to fit. This does not block. */
bool take_attributes(const struct statx *, uint16_t number, struct attributes *);
