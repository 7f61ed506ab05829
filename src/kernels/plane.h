/* Two-dimensional copies, to which rt_copy_strided() reduces every box. */
#ifndef RT_KERNELS_PLANE_H
#define RT_KERNELS_PLANE_H

#include "kernels/isa.h"

typedef struct rt_copy_axis {
    int64_t extent;
    int64_t from_stride;
    int64_t to_stride;
} rt_copy_axis;

typedef struct rt_plane {
    rt_copy_axis outer;
    rt_copy_axis inner; /* The one with the least stride in the destination. */
    int64_t cell; /* Bytes that are adjacent on both sides: an element, or a dense row of them. */
} rt_plane;

void rt_plane_copy(const rt_isa *isa, const rt_plane *p, const char *from, char *to);

#endif
