/* A layout as one number, so that processes can tell whether they have the same one. */
#ifndef RT_LAYOUT_DIGEST_H
#define RT_LAYOUT_DIGEST_H

#include "layout/layout.h"

/* It leaves out the layout's origin and the names of its axes. 0 for NULL. */
uint64_t rt_layout_digest(const rt_layout *layout);

#endif
