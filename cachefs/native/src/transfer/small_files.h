/* Files of at most one chunk, on their way from the source to their cache files.
 *
 * One order opens, reads, checks and closes such a file, and answers the opens that wait for it.
 * Its handles then read it from memory, until Python has had it stored or gives it up.
 */
#pragma once
#include "../engine/engine.h"

/* As in native/small_files.py. */
enum small_state { SMALL_WAITING, SMALL_READING, SMALL_ARRIVED, SMALL_FAILED };
#define HAS_REAL_INODE 1
#define ASKS_FOR_STAMPS 2 /* the source's client does not learn them from the read itself */
#define READS_DIRECTLY 4  /* past that client's pages, which may be old; any alignment will do */
#define CHECKS_AT_CLOSE 8 /* whose reply has the stamps on NFSv4, unless the file is delegated */

#define MOST_SMALL_BYTES (1 << 20)

/* Each reference is owned by Python, an order or a read. The fields down to `path` are constant.
 * The table's lock guards the others, but `data` stays as it is once the file has arrived. */
struct small_file {
    uint64_t node, file; /* 0 for one that is only read for Python */
    struct attributes version;
    size_t length; /* of `data`: all of the file, or its first bytes */
    unsigned traits;
    char *path;
    _Atomic unsigned references;
    _Atomic enum small_state state;
    bool is_listed;
    char *data;
    struct waiting_open *opens;
    uint64_t served, reached; /* the bytes that reads asked for, and the end of the farthest */
    struct small_file *next;
};

/* Since the last call. The bytes and the time are those of the orders that have no ticket. */
struct small_totals { uint64_t bytes; int64_t nanos; uint64_t opens, open_bytes; };

/* `answer` gives a request a handle on the file, or with NULL sends it to Python. It returns
 * whether it gave one. */
void small_files_attach(bool (*answer)(uint64_t unique, const struct small_file *));
struct small_totals small_files_take_totals(void);

struct small_file *small_file_new(const char *path); /* NULL: out of memory */
void small_file_unref(struct small_file *);
/* While it is listed, it answers its node's reads. */
void small_file_list(struct small_file *);
void small_file_unlist(struct small_file *);
bool small_file_is_listed(uint64_t node);
/* Answers the request once the file has arrived. */
void small_file_add_open(struct small_file *, uint64_t unique);
void small_file_send_opens_on(struct small_file *);
/* Bytes that came another way, or with NULL that none will. Not for one that an order has begun. */
void small_file_fill(struct small_file *, const char *data);
/* The same with the next bytes of a socket, if they have this hash. It blocks. Returns 0 or an
 * errno: EBADMSG for another hash, after which the socket can still be used. */
int small_file_receive(struct small_file *, int socket, uint64_t digest);
void small_file_use(struct small_file *, uint64_t *served, uint64_t *reached);
/* A reference to the file that holds this range, with `size` cut to its end. Or NULL. */
struct small_file *small_file_begin_read(uint64_t node, uint64_t offset, uint32_t *size);

/* To read it with the daemon's identity, in LANE_FETCH. Nobody awaits it. NULL: out of memory. */
struct order *small_file_order(struct small_file *, int root);
/* A whole cache file, which must be sealed and of this size. Returns 0 or an errno. It blocks. */
int small_file_read_stored(uint64_t file, char *buffer, size_t size);

/* An order on several files, one after the other. It owns their references and `above`. */
struct small_order {
    struct order order;
    int root;
    char *above; /* a folder that the caller must be able to enter, or NULL */
    uint64_t bytes;
    size_t count;
    struct small_item {
        struct small_file *file;
        int error;
        uint64_t digest;
        char head[16];
    } items[];
};

enum lane small_order_read(struct order *);  /* skips those that another order has begun */
enum lane small_order_store(struct order *); /* makes their cache files */
enum lane small_order_hash(struct order *);  /* reads the cache files that they have */
void small_order_release(struct order *);
