/* The forms of the threads' own replies. Those that send one return true. */
#pragma once
#include "nodes.h"

struct fuse_entry_out describe_entry(const struct answer *);
bool reply(int device, uint64_t unique, int error, const void *body, size_t size);
/* To a LOOKUP, a GETATTR or a SETATTR. */
bool reply_with_node(int device, const struct fuse_in_header *, const struct answer *);
