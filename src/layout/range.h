/* Ranges: what one rank holds of a tensor that lies in a flat buffer. */
#ifndef RT_LAYOUT_RANGE_H
#define RT_LAYOUT_RANGE_H

#include "catalog/entry.h"

/* The buffer holds the tensor in row-major order once its dimensions are put in `order`. */
typedef struct rt_range {
    int ndim;
    const int64_t *shape;
    const int64_t *order; /* Each dimension once, from the slowest to the fastest. */
    int64_t first;        /* Where the rank's elements start in that order. */
} rt_range;

/* One rank's part of some flat buffers, to be written as a rank file without the other ranks. */
typedef struct rt_rank_part {
    int rank, rank_count;
    uint64_t set;
    const rt_range *ranges; /* One for each entry of the catalog, which are one-dimensional. */
} rt_rank_part;

/* Whether `order` has each of `ndim` dimensions once. */
bool rt_is_order(int ndim, const int64_t *order);

/* Gives the full tensor `entry` the pieces of `local`, a rank's one-dimensional tensor of at most
 * one piece, which `range` places. Refuses a `local` of another dtype, or that does not fit. */
rt_status rt_entry_add_ranged(rt_arena *arena, rt_entry *entry, const rt_range *range,
                              const rt_entry *local, int rank, rt_error *err);

#endif
