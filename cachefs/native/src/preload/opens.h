/* Where a new descriptor goes. */
#pragma once
#include "loans.h"

/* A descriptor of a file in an --immutable tree, without a call on the source; or else -1. */
int open_immutable(int folder, const char *path, int flags);
/* After libc has opened `path` as `fd`, which may then become another file's descriptor. */
void divert(int fd, int folder, const char *path, int flags, int64_t began);
