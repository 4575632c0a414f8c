/* Shared flocks that the threads gave, and the nodes whose closes Python must hear of. */
#pragma once
#include "../common.h"

/* A shared flock that the threads gave. A file is known by the inode number that it shows. The
 * table owns it, under its lock, until `locks_claim` hands it to the caller. */
struct holder { struct holder *next; uint64_t number, owner, fh; };

bool locks_share(uint64_t number, uint64_t owner, uint64_t fh); /* false: Python decides */
bool locks_unshare(uint64_t owner);                             /* false: it held none here */
/* Python takes a file's locks over, until it unclaims them. The caller frees the holders, and
 * drops their records once it has its own. */
struct holder *locks_claim(uint64_t number);
void locks_unclaim(uint64_t number);

/* Each request for a range lock or an exclusive flock watches its node, until Python has no more
 * use for its closes. */
void locks_watch(uint64_t node);
void locks_unwatch(uint64_t node, unsigned count);
bool locks_are_watched(uint64_t node);
