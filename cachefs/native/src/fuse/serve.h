/* The requests that the threads answer without Python. */
#pragma once
#include "../common.h"

/* Returns whether the request is dealt with. `scratch` holds the reply to a read. */
bool serve(int device, struct fuse_in_header *, char *scratch);
