/* Where a new descriptor goes, and what the job's own changes mean for the others. */
#pragma once
#include "loans.h"

/* A descriptor of a file in an --immutable tree, without a call on the source; or else -1. */
int open_immutable(int folder, const char *path, int flags);
/* After libc has opened `path` as `fd`, which may then become another file's descriptor. */
void divert(int fd, int folder, const char *path, int flags, int64_t began);
static inline int64_t open_begins(void) { return view_count ? clock_nanos(CLOCK_MONOTONIC) : 0; }

/* After the job has removed a name, or given it to another file. `new_path` is for a rename. */
void note_renamed(int folder, const char *path, int new_folder, const char *new_path);
/* After the job has changed a file by its name: its bytes, or only its attributes. */
void note_changed(int folder, const char *path, bool has_new_bytes);
