/* The kernel asks for a file's capabilities before each write, to take them away. A file that was
 * just made or written has none, so only the first such question goes to the source. */
#include "capabilities.h"

#include <stdatomic.h>

#define NODES 4096
#define AUDIT_SIZE 24 /* sizeof(struct vfs_ns_cap_data) */

/* Nodes, by their hash. Any thread writes these, with no lock: a lost entry costs one question. */
static _Atomic uint64_t without[NODES], measured[NODES];

void capabilities_note_none(uint64_t node) { without[spread(node) % NODES] = node; }

void capabilities_forget(uint64_t node) {
    atomic_compare_exchange_strong(&without[spread(node) % NODES], &node, 0);
}

/* The kernel's audit asks at each lookup, and a nosuid mount delegations none. A program's getxattr
 * differs from that in asking for the size first. */
bool capabilities_are_absent(uint64_t node, uint32_t size) {
    size_t place = spread(node) % NODES;
    if (without[place] == node) return true;
    if (!size) measured[place] = node;
    return size == AUDIT_SIZE && measured[place] != node;
}
