/* Where a new descriptor goes. */
#pragma once
#include "loans.h"

/* A descriptor of a file that is immutable or announced, without a call on the source; or else -1. */
int open_by_path(int folder, const char *path, int flags);
/* After libc has opened `path` as `fd`, which may then become another file's descriptor. */
void divert(int fd, int folder, const char *path, int flags, int64_t began);
