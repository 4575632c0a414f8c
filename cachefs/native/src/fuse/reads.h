/* Answering reads from a cache file. */
#pragma once
#include "../common.h"

void reads_start(void);
void reads_keep_one_copy(void);
/* False if Python must answer. `scratch` has room for the longest read. */
bool serve_read(int device, struct fuse_in_header *, char *scratch);
