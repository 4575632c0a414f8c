/* What the threads may answer from the inode table, and what they must ask the source first. */
#pragma once
#include "access.h"

#include <limits.h>

#define MAX_BUSY_FOLDERS 4096

/* How long answers hold, as inodes/expiry.py has decided. Times are on Python's clock. */
struct terms {
    double ttl, doubted_before;
    double vouch_seconds; /* for which the server's word on a file counts */
    double clock_offset;  /* from the monotonic clock */
};

/* For the kernel, with the seconds for which it may keep the name and the attributes. */
struct answer { uint64_t node; struct attributes attributes; double name_seconds, attr_seconds; };

/* A stat of one name on the source. On a shared mount it is made as the caller, whose `right` it
 * tells. */
struct question {
    uint64_t folder, node; /* the node that the table has under the name, or 0 */
    struct attributes folder_attributes;
    uint64_t device;
    double cache_seconds;
    double asked;     /* whoever asks sets it */
    bool from_server; /* the client's cache will not do */
    bool checks_on_client;
    struct right right;
    size_t name_at;
};
/* The folder's path from the source's root, a NUL, and from `name_at` on the name and a NUL. */
typedef char question_text[PATH_MAX];

enum verdict { ANSWERED, ASK_SOURCE, ASK_PYTHON };
struct folder_use { uint64_t folder; uint32_t hits, misses; };

/* Their lock comes before that of the delegations. A lookup that is answered is counted. */
enum verdict nodes_look_up(const struct fuse_in_header *, struct answer *, struct question *,
                           question_text);
enum verdict nodes_stat(uint64_t node, struct answer *, struct question *, question_text);
/* For an open of a cached file that is in doubt, or on a shared mount by a caller not yet allowed. */
bool nodes_ask_to_open(const struct fuse_in_header *, struct question *, question_text);
/* For a create in a folder that workers may probe, of a name that is not known. */
bool nodes_ask_to_create(const struct fuse_in_header *, const char *name, struct question *,
                         question_text);
/* If the source shows a known name unchanged, this renews it. */
bool nodes_confirm(const struct question *, const char *name, const struct attributes *found);
/* False unless the table has taken in what the source showed when it was asked. */
bool nodes_answer(const struct question *, const char *name, bool is_lookup, struct answer *);
bool nodes_confirm_missing(const struct question *, const char *name);
/* Whether the server has vouched for a file since the last cause for doubt, and if that matters,
 * whether it is within the TTL. `number` gets its `st_ino`. */
bool node_is_sure(uint64_t node, bool within_ttl, uint64_t *number);
/* For an open that may fetch it: false unless its attributes are fresh. Gives those and its path
 * from the source's root, and notes that the kernel may get pages of it. */
bool node_prepare_fetch(uint64_t node, struct attributes *, char path[PATH_MAX]);
uint64_t node_size(uint64_t node);
void node_note_forget(uint64_t node, uint64_t references);

double nodes_now(void);
void nodes_set_terms(struct terms);
size_t nodes_take_busy(struct folder_use[MAX_BUSY_FOLDERS]);
/* Whether Python's handlers answer all of a caller's lookups and opens. These take no lock. */
void thread_set_relayed(uint32_t thread, bool);
bool thread_is_relayed(uint32_t thread);
