/* What the job's own changes mean for its readers and for the table. */
#pragma once
#include "loans.h"

/* Before a call that truncates a file by its name. */
void before_emptying(int folder, const char *path);
/* Makes that call on the mount, if the job's writers go there. Returns whether it did. */
bool truncate_on_mount(const char *path, off_t size);
/* A writer has opened `fd`, or truncated its file if that is -1. Its readers get these notes.
 * EMPTIED among them only says that the file was truncated. */
void alert_readers(struct view *, uint64_t ino, int fd, unsigned notes);
/* After the job has changed a file by its name: its bytes, or only its attributes. */
void note_changed(int folder, const char *path, int flags, bool has_new_bytes);
/* After the job has removed a name, or given it to another file. `new_path` is for a rename. */
void note_renamed(int folder, const char *path, int new_folder, const char *new_path);

_Atomic uint8_t *mount_folder_of(const struct view *, const char *relative);
/* After a change of this name has failed with `error`. Whether it should be tried again. */
bool waits_for_daemon(int error, int folder, const char *path, int *tries);
