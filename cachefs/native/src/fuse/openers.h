/* Which processes have opened files. */
#pragma once
#include "../common.h"

/* Map the table of system/users.py. Returns an errno. */
int openers_attach(int table);
void openers_note(const struct fuse_in_header *in);
