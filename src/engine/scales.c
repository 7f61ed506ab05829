/* Dequantising a band: which scales it needs, and the walk over its rows. */
#include "engine/internal.h"

void rt_scales_box(const rt_entry *weight, const int64_t *start, const int64_t *extent, rt_box *out)
{
    for (int d = 0; d < weight->ndim; d++) {
        out->start[d] = start[d] / weight->block[d];
        out->extent[d] = rt_ceil_div(start[d] + extent[d], weight->block[d]) - out->start[d];
    }
}

int64_t rt_scales_per_band(const rt_entry *weight, const int64_t *band)
{
    int64_t count = 1;
    for (int d = 0; d < weight->ndim; d++)
        count *= 1 + rt_ceil_div(band[d] - 1, weight->block[d]);
    return count;
}

/* The scales from the element at `index` within the band to the end of its row. */
static rt_row_scales scales_from(const rt_scaled_band *band, const int64_t *index)
{
    const rt_entry *weight = band->weight;
    int64_t at = 0, position = 0, block = 1;
    for (int d = 0; d < weight->ndim; d++) {
        position = band->box->start[d] + index[d];
        block = weight->block[d];
        at = at * band->scale_box.extent[d] + position / block - band->scale_box.start[d];
    }
    return (rt_row_scales){band->scales + at, (size_t)block, (size_t)(position % block)};
}

bool rt_band_dequantise(const rt_scaled_band *band, rt_dtype dtype, unsigned char *to)
{
    int outer = band->weight->ndim - 1;
    int64_t index[RT_MAX_DIMS] = {0};
    size_t length = (size_t)band->box->extent[outer], done = 0;
    bool overflowed = false;
    do {
        overflowed |=
            rt_dequantise(band->weight->dtype, band->elements + done, scales_from(band, index),
                          dtype, to + done * rt_dtype_size(dtype), length);
        done += length;
    } while (rt_index_next(outer, index, band->box->extent, NULL));
    return overflowed;
}

int64_t rt_band_find_scaled_overflow(const rt_scaled_band *band, rt_dtype dtype, double *value)
{
    const rt_entry *weight = band->weight;
    int64_t index[RT_MAX_DIMS] = {0}, at = 0;
    unsigned char result[sizeof(double)];
    rt_row_scales scales;
    do {
        scales = scales_from(band, index);
        rt_cast(weight->dtype, band->elements + at, RT_F64, value, 1);
    } while (!rt_dequantise(weight->dtype, band->elements + at++, scales, dtype, result, 1) &&
             rt_index_next(weight->ndim, index, band->box->extent, NULL));
    *value *= *scales.values;
    return at - 1;
}
