/* The requests that the threads answer without Python. */
#pragma once
#include "../common.h"

/* Returns whether the request is dealt with. `scratch` holds the reply to a read. */
bool serve(int device, struct fuse_in_header *, char *scratch);
/* A read-only OPEN of a cached file, by a caller who may. */
bool serve_allowed_open(int device, struct fuse_in_header *);
/* The same if the source must be asked first. */
bool serve_open_by_probe(int device, const struct fuse_in_header *);
