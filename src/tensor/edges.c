#include "tensor/edges.h"

#include "base/numbers.h"

#include <stdlib.h>

static int by_value(const void *a, const void *b)
{
    return RT_ORDER(*(const int64_t *)a, *(const int64_t *)b);
}

void rt_edges_sort(rt_edges *edges)
{
    if (!edges->count)
        return;
    qsort(edges->items, edges->count, sizeof *edges->items, by_value);
    size_t last = 0;
    for (size_t i = 1; i < edges->count; i++) {
        if (edges->items[i] != edges->items[last])
            edges->items[++last] = edges->items[i];
    }
    edges->count = last + 1;
}

size_t rt_edges_below(const rt_edges *edges, int64_t index)
{
    size_t low = 0, high = edges->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (edges->items[middle] < index)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}
