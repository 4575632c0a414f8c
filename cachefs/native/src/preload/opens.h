/* Where a new descriptor goes. */
#pragma once
#include "loans.h"

#include <stdio.h>

/* A descriptor for which libc need not open the source: of an immutable or announced file, or of
 * the mount for a writer that holds a lock. Or else -1. */
int open_by_path(int folder, const char *path, int flags);
/* After libc has opened `path` as `fd`, which may then become another file's descriptor. */
void divert(int fd, FILE *its_stream, int folder, const char *path, int flags, int64_t began);
