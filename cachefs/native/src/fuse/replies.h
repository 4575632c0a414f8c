/* The way of pyfuse3's replies to the kernel. */
#pragma once
#include "../common.h"

/* Completes a reply of pyfuse3's, notes what it gives the kernel, and sends it. */
void reply_deliver(int device, struct fuse_out_header *);
