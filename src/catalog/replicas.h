/* Pipeline stages may cut a tensor that they share in different ways, but the planner knows
 * replicas only by their equal boxes. */
#ifndef RT_CATALOG_REPLICAS_H
#define RT_CATALOG_REPLICAS_H

#include "catalog/entry.h"

/* Where the pieces hold more than the tensor, cuts each at the edges of all the others. Any two
 * then have the same box, or lie apart. */
rt_status rt_entry_align_replicas(rt_arena *arena, rt_entry *entry, rt_error *err);

#endif
