/* Where a new descriptor goes. */
#pragma once
#include "loans.h"

#include <stdio.h>

/* A descriptor of an immutable or announced file, without a call on the source; or else -1. */
int open_by_path(int folder, const char *path, int flags);
/* After libc has opened `path` as `fd`, which may then become another file's descriptor. */
void divert(int fd, FILE *its_stream, int folder, const char *path, int flags, int64_t began);
