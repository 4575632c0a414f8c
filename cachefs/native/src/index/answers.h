/* The forms of the threads' own replies. Each returns true. */
#pragma once
#include "nodes.h"

bool reply(int device, uint64_t unique, int error, const void *body, size_t size);
/* To a LOOKUP, a GETATTR or a SETATTR. */
bool reply_with_node(int device, const struct fuse_in_header *, const struct answer *);
