/* A job whose ranks are threads, so that collective calls are tested with no MPI. */
#ifndef TESTS_SUPPORT_RANKS_H
#define TESTS_SUPPORT_RANKS_H

#include "retensor/transport.h"
#include "support/check.h"

enum {
    MAX_TEST_RANKS = 64
};

typedef struct rank_outcome {
    rt_status status;
    rt_error error;
    uint64_t bytes_sent, exchanges;
} rank_outcome;

/* What one rank does. cmocka's checks work on the main thread only: leave results in `context`. */
typedef rt_status (*rank_fn)(rt_transport *transport, void *context, rt_error *err);

/* Runs `work` as each of `world_size` ranks, and returns their outcomes, which last until the next
 * call. Nothing is buffered: a send waits for its receive. What would hang fails the test instead.
 * Only what the ranks themselves allocate counts for faults.h. */
const rank_outcome *run_ranks(int world_size, rank_fn work, void *context);

/* The same, but rank `victim` dies in its exchange number `index`, counting from 0: that one fails,
 * and then so does each exchange that waits in vain. */
const rank_outcome *run_ranks_and_kill(int world_size, rank_fn work, void *context, int victim,
                                       uint64_t index);

/* Runs the ranks, which must all end with one status and message. That goes in `test_error`, so
 * that require_ok(), require_error() and for_each_failed_allocation() can wrap this. */
rt_status run_ranks_as_one(int world_size, rank_fn work, void *context);

#endif
