/* Reduces a strided box to as few axes as it needs, and copies it a plane at a time. */
#include "kernels/plane.h"
#include "retensor/limit.h"

#include <assert.h>
#include <stdlib.h>

typedef struct box {
    int ndim;
    rt_copy_axis axes[RT_MAX_DIMS]; /* By rising stride in the destination. */
} box;

static void insert_axis(box *b, rt_copy_axis axis)
{
    assert(b->ndim < RT_MAX_DIMS);
    int at = b->ndim++;
    for (; at > 0 && b->axes[at - 1].to_stride > axis.to_stride; at--)
        b->axes[at] = b->axes[at - 1];
    b->axes[at] = axis;
}

/* An axis of one step, if there is none at that place. */
static rt_copy_axis remove_axis(box *b, int at)
{
    if (at >= b->ndim)
        return (rt_copy_axis){.extent = 1};
    rt_copy_axis axis = b->axes[at];
    for (b->ndim--; at < b->ndim; at++)
        b->axes[at] = b->axes[at + 1];
    return axis;
}

/* Whether one step of `outer` is a whole run of `inner` on both sides. */
static bool continues(rt_copy_axis inner, rt_copy_axis outer)
{
    return outer.from_stride == inner.extent * inner.from_stride &&
           outer.to_stride == inner.extent * inner.to_stride;
}

static void merge_axes(box *b)
{
    for (int i = b->ndim - 1; i > 0; i--) {
        if (continues(b->axes[i - 1], b->axes[i]))
            b->axes[i - 1].extent *= remove_axis(b, i).extent;
    }
}

/* The axis along which the source is densest, so that a plane uses all of the lines it reads. */
static int densest_in_source(const box *b)
{
    int best = 0;
    for (int i = 1; i < b->ndim; i++) {
        int64_t stride = llabs(b->axes[i].from_stride);
        if (stride != 0 && stride < llabs(b->axes[best].from_stride))
            best = i;
    }
    return best;
}

static rt_plane remove_plane(box *b, int64_t element_size)
{
    rt_plane plane = {.cell = element_size, .inner = remove_axis(b, 0)};
    if (plane.inner.from_stride == element_size && plane.inner.to_stride == element_size) {
        plane.cell *= plane.inner.extent;
        plane.inner = remove_axis(b, 0);
    }
    int densest = densest_in_source(b);
    bool crosses =
        b->ndim > 0 && llabs(b->axes[densest].from_stride) < llabs(plane.inner.from_stride);
    plane.outer = remove_axis(b, crosses ? densest : 0);
    return plane;
}

static void copy_planes(const rt_isa *isa, const rt_plane *plane, const rt_copy_axis *axes,
                        int ndim, const char *from, char *to)
{
    if (ndim == 0) {
        rt_plane_copy(isa, plane, from, to);
        return;
    }
    rt_copy_axis axis = axes[ndim - 1];
    for (int64_t i = 0; i < axis.extent; i++)
        copy_planes(isa, plane, axes, ndim - 1, from + i * axis.from_stride,
                    to + i * axis.to_stride);
}

void rt_copy_strided_with(const rt_isa *isa, int ndim, const int64_t *extent, size_t element_size,
                          const void *from, const int64_t *from_strides, void *to,
                          const int64_t *to_strides)
{
    box b;
    b.ndim = 0;
    int64_t from_offset = 0, to_offset = 0;
    for (int i = ndim - 1; i >= 0; i--) {
        rt_copy_axis axis = {extent[i], from_strides[i], to_strides[i]};
        if (axis.extent == 0)
            return;
        if (axis.extent == 1)
            continue;
        if (axis.to_stride < 0) { /* Walk it from its other end. */
            from_offset += (axis.extent - 1) * axis.from_stride;
            to_offset += (axis.extent - 1) * axis.to_stride;
            axis = (rt_copy_axis){axis.extent, -axis.from_stride, -axis.to_stride};
        }
        insert_axis(&b, axis);
    }
    merge_axes(&b);
    rt_plane plane = remove_plane(&b, (int64_t)element_size);
    copy_planes(isa, &plane, b.axes, b.ndim, (const char *)from + from_offset,
                (char *)to + to_offset);
}

void rt_copy_strided(int ndim, const int64_t *extent, size_t element_size, const void *from,
                     const int64_t *from_strides, void *to, const int64_t *to_strides)
{
    rt_copy_strided_with(rt_isa_chosen(), ndim, extent, element_size, from, from_strides, to,
                         to_strides);
}
