/* A view is one source as this process sees it, with the table of its mount. */
#pragma once
#include "system.h"

#define MOST_VIEWS 64

/* The constructor sets a view. Any thread may then change its atomic fields, with no lock. */
struct view {
    struct header *header;
    _Atomic uintptr_t mapping; /* the widest so far, plus the logarithm of its size */
    bool is_on_mount;          /* the job's paths lead to the mount, and not to the source itself */
    const char *root;          /* what the table's paths are relative to, for the job */
    char top[PATH_BYTES];      /* the folder that the user named: `root`, or one below it */
};
extern struct view views[MOST_VIEWS];
extern _Atomic int view_count;
#define EACH_VIEW(view) for (struct view *view = views; view < views + view_count; view++)

/* A copy of a record's facts, as they stood at one `sequence`. */
struct finding {
    struct view *view;
    struct record *record;
    place at;
    uint32_t sequence;
    struct facts facts;
};

void views_attach(void);
/* Whether a daemon stands behind the table, and this process is still its user's. */
bool view_is_usable(const struct view *);
/* The view that has an absolute path, and that path from its root. NULL if there is none. */
struct view *view_of(const char *path, const char **relative);
/* The same for a path as a program spells it. It may lead anywhere, through symlinks. */
struct view *view_of_spelling(int folder, const char *, char buffer[PATH_BYTES],
                              const char **relative);

static inline bool any_opens_by_path(void) {
    EACH_VIEW(view) {
        if (view->header->terms & OPENS_BY_PATH) return true;
    }
    return false;
}

bool read_record(struct view *, place, struct finding *);
/* Returns the first record of an inode or a path that `accept` takes. */
typedef bool acceptor(const struct finding *, const void *);
bool find_by_inode(struct view *, uint64_t ino, acceptor *, const void *, struct finding *);
bool find_by_path(struct view *, const char *relative, acceptor *, const void *, struct finding *);
/* Whether a file has the version of a record of its inode. */
static inline bool has_stamps(const struct facts *facts, const struct stat *found) {
    return (uint64_t)found->st_size == facts->size && nanos_of(found->st_mtim) == facts->mtime &&
           nanos_of(found->st_ctim) == facts->ctime;
}
bool has_path(const struct finding *, const char *relative);
/* Its file's path for the job. */
bool path_of_record(const struct finding *, char path[PATH_BYTES]);
int open_cache_file(const struct finding *, int flags);
int open_on_mount(const struct view *, const char *relative, int flags);

enum route route_of(const struct view *, uint64_t ino);
/* Returns the route that holds now: `wanted`, unless a writer has another already. Readers on the
 * mount are alerted if a writer goes to the source. */
enum route claim_route(const struct view *, uint64_t ino, enum route wanted);
/* Once a descriptor of the mount has its final number. A sweep may have missed it until then, and
 * cleared the mark. If a writer has gone to the source meanwhile, the readers are alerted. */
void note_on_mount(const struct view *, uint64_t ino, bool writes);

/* Each returns false if the paths are too long for a hint. */
bool post_hint(const struct view *, enum hint_kind, const char *path, const char *second);
/* Of a file that was opened. With a descriptor, its bytes go along if the daemon takes them. */
bool post_open(struct view *, enum hint_kind, const char *path, const struct stat *, int fd);
