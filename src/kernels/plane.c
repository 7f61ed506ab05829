#include "kernels/plane.h"

#include "base/numbers.h"
#include "kernels/bits.h"

#include <stdlib.h>

enum {
    SHORT_CELL = 256, /* Up to this size, inline moves beat a call of memcpy. */
    TILE_CELLS = 32   /* The side of a tile, where no transposing kernel applies. */
};

/* Moves each cell in chunks of `width` bytes, the last of which may overlap the one before. */
RT_SPECIALISED void move_cells(int64_t width, int64_t cell, rt_axis outer, rt_axis inner,
                               const char *from, char *to)
{
    for (int64_t i = 0; i < outer.extent; i++) {
        for (int64_t j = 0; j < inner.extent; j++) {
            const char *source = from + i * outer.from_stride + j * inner.from_stride;
            char *target = to + i * outer.to_stride + j * inner.to_stride;
            for (int64_t at = 0; at < cell - width; at += width)
                memcpy(target + at, source + at, (size_t)width);
            memcpy(target + cell - width, source + cell - width, (size_t)width);
        }
    }
}

static void copy_cells(const rt_plane *p, const char *from, char *to)
{
    int64_t cell = p->cell;
    if (cell == 1)
        move_cells(1, 1, p->outer, p->inner, from, to);
    else if (cell == 2)
        move_cells(2, 2, p->outer, p->inner, from, to);
    else if (cell == 4)
        move_cells(4, 4, p->outer, p->inner, from, to);
    else if (cell == 8)
        move_cells(8, 8, p->outer, p->inner, from, to);
    else if (cell == 16)
        move_cells(16, 16, p->outer, p->inner, from, to);
    else if (cell < 8)
        move_cells(2, cell, p->outer, p->inner, from, to);
    else if (cell < 32)
        move_cells(8, cell, p->outer, p->inner, from, to);
    else if (cell <= SHORT_CELL)
        move_cells(32, cell, p->outer, p->inner, from, to);
    else
        move_cells(cell, cell, p->outer, p->inner, from, to);
}

/* Copies the part that starts at (outer, inner), and is at most `side` cells each way. */
static void copy_part(const rt_plane *p, int64_t outer, int64_t inner, int64_t side,
                      const char *from, char *to)
{
    rt_plane part = *p;
    part.outer.extent = RT_MIN(side, p->outer.extent - outer);
    part.inner.extent = RT_MIN(side, p->inner.extent - inner);
    copy_cells(&part, from + outer * p->outer.from_stride + inner * p->inner.from_stride,
               to + outer * p->outer.to_stride + inner * p->inner.to_stride);
}

static void copy_tiles(const rt_plane *p, const char *from, char *to)
{
    for (int64_t outer = 0; outer < p->outer.extent; outer += TILE_CELLS) {
        for (int64_t inner = 0; inner < p->inner.extent; inner += TILE_CELLS)
            copy_part(p, outer, inner, TILE_CELLS, from, to);
    }
}

void rt_plane_copy(const rt_isa *isa, const rt_plane *plane, const char *from, char *to)
{
    (void)isa;
    if (llabs(plane->outer.from_stride) < llabs(plane->inner.from_stride))
        copy_tiles(plane, from, to);
    else
        copy_cells(plane, from, to);
}
