#include "changes.h"

#define LET_GO_TRIES 50
#define LET_GO_PAUSE_NANOS 20000000

static bool confirm(const struct finding *found, const void *real) {
    found->record->notes |= has_stamps(&found->facts, real) ? EMPTIED : OUTDATED;
    return false;
}

OWN_FRAME void before_emptying(int folder, const char *path) {
    char buffer[PATH_BYTES];
    const char *relative;
    struct finding found;
    struct stat real;
    struct view *view = view_of_spelling(folder, path, buffer, &relative);
    if (!view || !find_by_path(view, relative, is_lent, NULL, &found)) return;
    if (SYS(newfstatat, folder, path, &real, 0)) found.record->notes |= OUTDATED;
    else find_by_inode(view, real.st_ino, confirm, &real, &found);
}

/* It opens only paths, since the close of any other descriptor would end the process's locks. */
OWN_FRAME bool truncate_on_mount(const char *path, off_t size) {
    char buffer[PATH_BYTES], name[48] = "/proc/self/fd/";
    const char *relative;
    struct identity real, same;
    SCOPED int fd = open_file(path, O_PATH);
    if (!identify(fd, &real) || !path_of_descriptor(fd, buffer)) return false;
    const struct view *view = view_of(buffer, &relative);
    if (!view || view->is_on_mount || real.device != view->header->source_device) return false;
    if (route_of(view, real.ino) != WRITES_MOUNT || !view_is_usable(view)) return false;
    SCOPED int other = open_on_mount(view, relative, O_PATH);
    if (!identify(other, &same) || same.device != view->header->mount_device) return false;
    add_number(name + strlen(name), other, 10);
    return same.ino == real.ino && !SYS(truncate, name, size);
}

struct write {
    int fd;
    unsigned notes;
    bool *has_readers;
};

/* For a file that was emptied by a name which `before_emptying` did not know. */
static OWN_FRAME bool is_still_at_its_path(const struct finding *found) {
    char path[PATH_BYTES];
    struct identity there;
    return path_of_record(found, path) && identify_at(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, &there) &&
           there.ino == found->facts.ino;
}

static bool was_its_version(const struct finding *found, const struct write *write, unsigned notes) {
    struct stat real;
    if (notes & (EMPTIED | WRITTEN)) return true;
    if (!SYS(fstat, write->fd, &real) && has_stamps(&found->facts, &real)) return true;
    return write->notes & EMPTIED && !(notes & (OUTDATED | REWRITTEN)) && is_still_at_its_path(found);
}

/* Only the readers of the version that the writer has found go over to its file. Any other would
 * get a mixture, or a new file that has its inode number. Those follow as after a change elsewhere.
 */
static bool tell_readers(const struct finding *found, const void *wish) {
    const struct write *write = wish;
    struct record *record = found->record;
    unsigned notes = atomic_fetch_and(&record->notes, ~EMPTIED);
    record->vouched = 0;
    record->checked = 0;
    if (notes & REMOVED || !is_held(found, NULL) || !was_its_version(found, write, notes))
        return false;
    record->notes |= write->notes & ~EMPTIED;
    *write->has_readers = true;
    return false;
}

void alert_readers(struct view *view, uint64_t ino, int fd, unsigned notes) {
    struct finding found;
    bool has_readers = false;
    find_by_inode(view, ino, tell_readers, &(struct write){fd, notes, &has_readers}, &found);
    if (has_readers) view->header->alerts++;
}

static bool lose_name(const struct finding *found, const void *notes) {
    found->record->vouched = 0;
    found->record->notes |= *(const unsigned *)notes;
    return false;
}

static bool is_any(const struct finding *found, const void *unused) {
    (void)found;
    (void)unused;
    return true;
}

static bool is_plain(const char *relative) {
    return *relative != '.' && *relative != '/' && !strstr(relative, "/.") &&
           !strstr(relative, "//");
}

/* A name under an odd spelling, or a folder's, may have been the way to any record. */
static void doubt_paths(void) {
    EACH_VIEW(view) {
        if (!(view->header->terms & OPENS_BY_PATH)) continue;
        view->header->epoch++;
        doubt_checks(view->header);
    }
}

/* Its folder with no symlinks, and its own name. Only an open by path needs that for sure. */
static struct view *view_of_name(int folder, const char *path, char buffer[PATH_BYTES],
                                 const char **relative) {
    const char *slash = strrchr(path, '/');
    if (!any_opens_by_path() || !slash || !slash[1])
        return view_of_spelling(folder, path, buffer, relative);
    if (!add_text(buffer, buffer, path)) return NULL;
    buffer[slash - path + 1] = 0;
    SCOPED int parent = SYS(openat, folder, buffer, O_PATH | O_DIRECTORY | O_CLOEXEC);
    return parent < 0 ? NULL : view_of_spelling(parent, slash + 1, buffer, relative);
}

OWN_FRAME void note_renamed(int folder, const char *path, int new_folder, const char *new_path) {
    char buffer[PATH_BYTES];
    char new_buffer[new_path ? PATH_BYTES : 1];
    const char *old, *new;
    struct finding found;
    struct identity moved;
    struct view *view = view_of_name(folder, path, buffer, &old);
    struct view *new_view = new_path ? view_of_name(new_folder, new_path, new_buffer, &new) : NULL;
    if (!view && !new_view) return;
    if (new_path && any_opens_by_path())
        if (!identify_at(new_folder, new_path, AT_SYMLINK_NOFOLLOW, &moved) || !S_ISREG(moved.mode))
            doubt_paths();
    if (view && new_path) view->header->moved = ticks_now(view->header);
    if (view == new_view && !strcmp(old, new)) return;
    if (new_view) find_by_path(new_view, new, lose_name, &(unsigned){REMOVED}, &found);
    if (view) find_by_path(view, old, lose_name, &(unsigned){new_path ? 0 : REMOVED}, &found);
    if (!view || view->is_on_mount) return;
    if (view == new_view && is_plain(old) && is_plain(new)) post_hint(view, MOVED, old, new);
    else if (!new_path && find_by_path(view, old, is_any, NULL, &found))
        post_hint(view, DROPPED, old, NULL);
}

static bool doubt(const struct finding *found, const void *unused) {
    (void)unused;
    found->record->vouched = 0;
    found->record->checked = 0;
    return false;
}

void note_changed(int folder, const char *path, int flags, bool has_new_bytes) {
    struct identity identity;
    struct finding found;
    flags = *path ? flags & AT_SYMLINK_NOFOLLOW : AT_EMPTY_PATH;
    if (!identify_at(folder, path, flags, &identity)) return;
    EACH_VIEW(view) {
        bool is_of_source = identity.device == view->header->source_device ||
                            identity.device == view->header->mount_device;
        if (is_of_source && S_ISDIR(identity.mode)) { /* its rights */
            doubt_checks(view->header);
            if (!(identity.mode & S_IXUSR)) doubt_paths();
        }
        if (!S_ISREG(identity.mode)) continue;
        find_by_inode(view, identity.ino, doubt, NULL, &found);
        enum route before = is_of_source ? route_of(view, identity.ino) : NO_ROUTE;
        bool is_on_mount = before == READS_MOUNT || before == WRITES_MOUNT;
        if (is_on_mount && identity.device == view->header->source_device)
            view->header->restamped = ticks_now(view->header);
        if (!has_new_bytes || !is_of_source) continue;
        claim_route(view, identity.ino, view->is_on_mount ? WRITES_MOUNT : WRITES_SOURCE);
        alert_readers(view, identity.ino, -1, WRITTEN | EMPTIED);
    }
}

static _Atomic uint8_t *mount_folder(const struct view *view, const char *relative, size_t length) {
    return &view->header->mount_folders[XXH3_64bits(relative, length) % MOUNT_FOLDERS];
}

_Atomic uint8_t *mount_folder_of(const struct view *view, const char *relative) {
    const char *slash = strrchr(relative, '/');
    return mount_folder(view, relative, slash ? slash - relative : 0);
}

/* NFS gives a file such a name if it is removed while it is open, and so does libfuse. */
static bool has_only_removed_files(int folder, const char *path) {
    SCOPED int fd = SYS(openat, folder, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    struct listing listing = {.fd = fd};
    for (const struct entry *entry; fd >= 0 && (entry = next_entry(&listing));) {
        const char *name = entry->name;
        if (!strcmp(name, ".") || !strcmp(name, "..")) continue;
        if (!starts_with(name, ".nfs") && !starts_with(name, ".fuse_hidden")) return false;
    }
    return true;
}

/* The daemon closes a file some time after the job has. Until then NFS keeps it in its folder under
 * another name, and SMB refuses to replace it. */
OWN_FRAME bool waits_for_daemon(int error, int folder, const char *path, int *tries) {
    char buffer[PATH_BYTES];
    const char *relative;
    if (error != ENOTEMPTY && error != EACCES && error != EBUSY) return false;
    struct view *view =
        ++*tries > LET_GO_TRIES ? NULL : view_of_spelling(folder, path, buffer, &relative);
    bool holds_names = view && view->header->terms & OPENS_HOLD_NAMES;
    if (!view || (error != ENOTEMPTY && !holds_names)) return false;
    size_t length = strlen(relative);
    while (length && relative[length - 1] == '/') length--;
    bool may_be_held = *mount_folder(view, relative, length) ||
                       (error != ENOTEMPTY && *mount_folder_of(view, relative));
    if (!may_be_held || !(holds_names || has_only_removed_files(folder, path))) return false;
    if (!view_is_usable(view) || !post_hint(view, IN_THE_WAY, "", NULL)) return false;
    /* The daemon moves its deadline at each turn. One that is held up must not use up the tries. */
    uint32_t deadline = view->header->deadline;
    do pause_for(LET_GO_PAUSE_NANOS);
    while (view->header->deadline == deadline && view_is_usable(view));
    return true;
}
