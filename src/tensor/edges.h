/* The indices at which boxes start or end along one dimension. Neighbours bound a cell of a grid.
 */
#ifndef RT_TENSOR_EDGES_H
#define RT_TENSOR_EDGES_H

#include "base/memory.h"

#include <stdint.h>

typedef RT_LIST(int64_t) rt_edges;

/* Sorts them, and drops repeats. */
void rt_edges_sort(rt_edges *edges);

/* How many of the sorted edges lie below `index`. */
size_t rt_edges_below(const rt_edges *edges, int64_t index);

#endif
