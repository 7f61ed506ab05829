/* Chooses the shape of a transfer's bands. A band should fit the cache, but each system call should
 * move a lot. Where both sides have one order, whole rows do both. A transpose or a split into many
 * narrow columns needs a larger band, grown each time for the side whose runs are shortest. */
#include "engine/internal.h"

#define CACHED_BAND_BYTES (512 * RT_KIB)

/* Runs this long make the cost of starting one small. Writes to a file cost the most. */
#define GOOD_MEMORY_RUN (1 * RT_KIB)
#define GOOD_READ (32 * RT_KIB)
#define GOOD_WRITE (128 * RT_KIB)

/* One side of a transfer, judged by its first piece. */
typedef struct side {
    int ndim;
    const rt_piece *piece;
    int order[RT_MAX_DIMS];
    double good_run, longest_run; /* In elements. */
} side;

/* How many elements of a band lie next to each other in the side's storage. */
static double run_length(const side *of, const int64_t *band)
{
    int64_t run = 1;
    for (int i = of->ndim - 1; i >= 0; i--) {
        int d = of->order[i];
        int64_t extent = of->piece->extent[d];
        if (run > 1 && extent > 1 && llabs(of->piece->view.strides[d]) != run)
            break;
        run *= RT_MIN(band[d], extent);
        if (band[d] < extent)
            break;
    }
    return (double)run;
}

static void describe(const rt_operand *operand, const int64_t *whole, bool written, side *out)
{
    const rt_piece *piece = operand->pieces[0];
    const rt_storage *storage = piece->view.storage;
    uint64_t good = !storage || storage->bytes ? GOOD_MEMORY_RUN : written ? GOOD_WRITE : GOOD_READ;
    *out = (side){.ndim = operand->entry->ndim, .piece = piece};
    rt_stride_order(out->ndim, piece->view.strides, out->order);
    out->good_run = (double)good / (double)rt_dtype_size(operand->entry->dtype);
    out->longest_run = run_length(out, whole);
}

/* 1 or more once the side's runs are good, or as long as they can be. */
static double contentment(const side *of, const int64_t *band)
{
    double run = run_length(of, band);
    return run >= of->longest_run ? 1 : RT_MIN(run / of->good_run, 1);
}

/* The fastest dimension of the side along which the band can grow, or -1. */
static int growing_dim(const side *of, const int64_t *band, const int64_t *whole)
{
    for (int i = of->ndim - 1; i >= 0; i--) {
        if (band[of->order[i]] < whole[of->order[i]])
            return of->order[i];
    }
    return -1;
}

void rt_band_shape(const rt_transfer *transfer, int64_t limit, int64_t *band)
{
    const int64_t *whole = transfer->extent;
    int ndim = transfer->from.entry->ndim;
    int64_t cached = (int64_t)(CACHED_BAND_BYTES / rt_dtype_size(transfer->from.entry->dtype));
    bool small = rt_volume(ndim, whole) <= RT_MIN(cached, limit);
    for (int d = 0; d < ndim; d++)
        band[d] = small ? whole[d] : 1;
    if (small)
        return;

    side from, to;
    describe(&transfer->from, whole, false, &from);
    describe(transfer->to.count ? &transfer->to : &transfer->from, whole, !transfer->is_visit, &to);
    for (;;) {
        double from_content = contentment(&from, band), to_content = contentment(&to, band);
        int d = growing_dim(from_content < to_content ? &from : &to, band, whole);
        if (d < 0)
            return;
        int64_t room = RT_MIN(from_content, to_content) < 1 ? limit : RT_MIN(cached, limit);
        int64_t grown = RT_MIN(2 * band[d], whole[d]);
        if (rt_volume(ndim, band) / band[d] * grown > room)
            return;
        band[d] = grown;
    }
}
