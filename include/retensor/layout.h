/* Layouts: a mesh of ranks, and which part of each tensor every rank holds.
 * A layout never changes, so any number of threads may share one. */
#ifndef RETENSOR_LAYOUT_H
#define RETENSOR_LAYOUT_H

#include "retensor/error.h"

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct rt_layout rt_layout;

/* Reads a layout file (docs/layout.md).
 * Ownership: free `*out` with rt_layout_free().
 * Errors: RT_ERR_IO; RT_ERR_FORMAT, naming the line or the key; RT_ERR_LIMIT; RT_ERR_NOMEM. */
RT_API RT_NODISCARD rt_status rt_layout_open(const char *path, rt_layout **out, rt_error *err);

/* The same for the `size` bytes of a layout file in memory. */
RT_API RT_NODISCARD rt_status rt_layout_parse(const char *text, size_t size, rt_layout **out,
                                              rt_error *err);

RT_API int rt_layout_rank_count(const rt_layout *layout);

RT_API void rt_layout_free(rt_layout *layout);

#ifdef __cplusplus
}
#endif
#endif
