/* What a layout would make of a catalog, checked before any of it is made. */
#ifndef RT_LAYOUT_COST_H
#define RT_LAYOUT_COST_H

#include "layout/layout.h"

/* Fails if the catalog's tensors on all ranks, cut or joined, come to too many parts. */
rt_status rt_layout_check_parts(const rt_layout *layout, const rt_catalog *catalog, rt_error *err);

/* Fails if padding expands them too far. */
rt_status rt_layout_check_padding(const rt_layout *layout, const rt_catalog *catalog,
                                  rt_error *err);

#endif
