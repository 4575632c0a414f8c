/* References to Python's bytes objects. */
#pragma once

/* Attributes and names stay in Python's bytes objects, since a copy for each file would add a
 * seventh to the daemon's memory. This points `place` at the content of one, or at NULL, and counts
 * the references. So only calls that come from Python may reach it. */
void share(const void **place, const void *content);
