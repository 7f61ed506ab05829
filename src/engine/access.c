/* Moves a box between a piece's storage and a band. Host memory takes one strided copy. Other
 * storage takes one call for each run of adjacent bytes: straight to the band where that has the
 * same run, and otherwise through the stage, a tile at a time. */
#include "engine/internal.h"

/* Runs shorter than this are read together with the gaps between them, if those are small: a system
 * call costs as much as copying a few KiB. */
#define SHORT_RUN 256
#define SMALL_GAP 4096

/* Added between staged runs, so that a transpose does not find them all in one cache set. */
#define RUN_PADDING 64

typedef struct move {
    const rt_workspace *space;
    const rt_view *view;
    const char *tensor;
    rt_ledger *ledger;
    rt_dtype dtype;
    int64_t element_size;
    bool writing;
    /* The box, from the largest stride in storage to the smallest. Strides are in bytes. */
    int ndim;
    int64_t extent[RT_MAX_DIMS], stored[RT_MAX_DIMS], banded[RT_MAX_DIMS];
    int64_t offset;
    unsigned char *elements;
    /* Each call to the storage takes the dimensions from this one on. */
    int run_dim;
} move;

/* Appends a dimension, going forwards in storage, or joins it to the one before. */
static void add_dim(move *m, int64_t extent, int64_t stored, int64_t banded)
{
    if (stored < 0) {
        m->offset += (extent - 1) * stored;
        m->elements += (extent - 1) * banded;
        stored = -stored;
        banded = -banded;
    }
    int last = m->ndim - 1;
    if (last >= 0 && m->stored[last] == stored * extent && m->banded[last] == banded * extent)
        extent *= m->extent[--m->ndim];
    m->extent[m->ndim] = extent;
    m->stored[m->ndim] = stored;
    m->banded[m->ndim++] = banded;
}

static void describe(move *m, const rt_entry *entry, const rt_piece *piece, const rt_box *part,
                     const rt_box *band)
{
    int ndim = entry->ndim, order[RT_MAX_DIMS];
    int64_t size = (int64_t)rt_dtype_size(entry->dtype), band_strides[RT_MAX_DIMS];
    const int64_t *strides = piece->view.strides;
    rt_dense_strides(ndim, band->extent, size, band_strides);
    rt_stride_order(ndim, strides, order);

    m->view = &piece->view;
    m->tensor = entry->label.name;
    m->ledger = rt_ledgers_find(m->space->ledgers, piece->view.storage);
    m->dtype = entry->dtype;
    m->element_size = size;
    m->offset = (int64_t)piece->view.offset +
                rt_index_offset(ndim, part->start, piece->start, strides) * size;
    m->elements += rt_index_offset(ndim, part->start, band->start, band_strides);
    for (int i = 0; i < ndim; i++) {
        int d = order[i];
        if (part->extent[d] > 1)
            add_dim(m, part->extent[d], strides[d] * size, band_strides[d]);
    }
    if (!m->ndim)
        add_dim(m, 1, size, size);
}

static int first_dim_of_run(const move *m)
{
    int64_t span = m->element_size, wanted = m->element_size;
    int dim = m->ndim;
    for (; dim > 0; dim--) {
        int64_t gap = m->stored[dim - 1] - span;
        bool read_through = !m->writing && (gap < 0 || (wanted < SHORT_RUN && gap <= SMALL_GAP));
        if (gap && !read_through)
            break;
        span += (m->extent[dim - 1] - 1) * m->stored[dim - 1];
        wanted *= m->extent[dim - 1];
    }
    return dim;
}

static rt_status move_run(const move *m, uint64_t offset, unsigned char *bytes, size_t size,
                          rt_error *err)
{
    if (m->writing) {
        rt_checksum_add_written(m->view->storage, offset, bytes, size);
        return rt_storage_write(m->view->storage, offset, bytes, size, err);
    }
    RT_TRY(rt_storage_read(m->view->storage, offset, bytes, size, err));
    if (m->ledger)
        RT_TRY(rt_ledger_add_read(m->space->ledgers, m->ledger, offset, bytes, size, err));
    else if (size == m->view->storage->size)
        RT_TRY(rt_ledgers_check_whole(m->space->ledgers, m->view->storage, m->tensor, bytes, err));
    if (m->view->fixups)
        rt_fix_up(m->dtype, m->view->fixups, bytes, size / (size_t)m->element_size);
    return RT_OK;
}

/* Moves each run of a box at `offset` to or from `bytes`, where it has the given strides. */
static rt_status move_runs(const move *m, const int64_t *extent, int64_t offset,
                           unsigned char *bytes, const int64_t *strides, rt_error *err)
{
    int64_t size = m->element_size, index[RT_MAX_DIMS] = {0};
    for (int d = m->run_dim; d < m->ndim; d++)
        size += (extent[d] - 1) * m->stored[d];
    do {
        RT_TRY(move_run(m, (uint64_t)(offset + rt_index_offset(m->run_dim, index, NULL, m->stored)),
                        bytes + rt_index_offset(m->run_dim, index, NULL, strides), (size_t)size,
                        err));
    } while (rt_index_next(m->run_dim, index, extent, NULL));
    return RT_OK;
}

/* The largest tile that the stage holds, and its strides there. */
static void fit_tile(const move *m, int64_t *tile, int64_t *staged)
{
    int64_t used = m->element_size, room = (int64_t)m->space->stage_size;
    bool full = false;
    for (int d = m->ndim - 1; d >= 0; d--) {
        bool pad = d == m->run_dim - 1 && used % 512 == 0;
        staged[d] = d >= m->run_dim ? m->stored[d] : used + (pad ? RUN_PADDING : 0);
        int64_t fits = staged[d] ? (room - used) / staged[d] + 1 : m->extent[d];
        tile[d] = full ? 1 : RT_MIN(fits, m->extent[d]);
        full |= tile[d] < m->extent[d];
        used += (tile[d] - 1) * staged[d];
    }
}

static rt_status move_staged(const move *m, rt_error *err)
{
    int64_t tile[RT_MAX_DIMS] = {0}, staged[RT_MAX_DIMS] = {0}, at[RT_MAX_DIMS] = {0};
    unsigned char *stage = m->space->stage;
    size_t size = (size_t)m->element_size;
    fit_tile(m, tile, staged);
    do {
        int64_t extent[RT_MAX_DIMS] = {0};
        for (int d = 0; d < m->ndim; d++)
            extent[d] = RT_MIN(tile[d], m->extent[d] - at[d]);
        int64_t offset = m->offset + rt_index_offset(m->ndim, at, NULL, m->stored);
        unsigned char *elements = m->elements + rt_index_offset(m->ndim, at, NULL, m->banded);
        if (m->writing)
            rt_copy_strided(m->ndim, extent, size, elements, m->banded, stage, staged);
        RT_TRY(move_runs(m, extent, offset, stage, staged, err));
        if (!m->writing)
            rt_copy_strided(m->ndim, extent, size, stage, staged, elements, m->banded);
    } while (rt_index_next(m->ndim, at, m->extent, tile));
    return RT_OK;
}

static rt_status move_box(move *m, rt_error *err)
{
    static const int64_t zeros[RT_MAX_DIMS];
    const rt_storage *storage = m->view->storage;
    size_t size = (size_t)m->element_size;
    if (!storage) {
        if (!m->writing)
            rt_copy_strided(m->ndim, m->extent, size, zeros, zeros, m->elements, m->banded);
        return RT_OK;
    }
    if (rt_view_is_plain_memory(m->view)) {
        unsigned char *stored = storage->bytes + m->offset;
        if (m->writing)
            rt_copy_strided(m->ndim, m->extent, size, m->elements, m->banded, stored, m->stored);
        else
            rt_copy_strided(m->ndim, m->extent, size, stored, m->stored, m->elements, m->banded);
        return RT_OK;
    }
    int last = m->ndim - 1;
    m->run_dim = first_dim_of_run(m);
    if (m->run_dim == last && m->stored[last] == m->element_size &&
        m->banded[last] == m->element_size)
        return move_runs(m, m->extent, m->offset, m->elements, m->banded, err);
    return move_staged(m, err);
}

rt_status rt_piece_load(const rt_workspace *space, const rt_entry *entry, const rt_piece *piece,
                        const rt_box *part, const rt_box *band, void *elements, rt_error *err)
{
    move m = {.space = space, .elements = elements};
    describe(&m, entry, piece, part, band);
    return move_box(&m, err);
}

rt_status rt_piece_store(const rt_workspace *space, const rt_entry *entry, const rt_piece *piece,
                         const rt_box *part, const rt_box *band, const void *elements,
                         rt_error *err)
{
    move m = {.space = space, .elements = (unsigned char *)elements, .writing = true};
    describe(&m, entry, piece, part, band);
    return move_box(&m, err);
}
