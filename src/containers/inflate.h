/* Deflated ranges of files, read at any position in bounded memory. */
#ifndef RT_CONTAINERS_INFLATE_H
#define RT_CONTAINERS_INFLATE_H

#include "catalog/catalog.h"

/* The caller has checked that the stored bytes lie within the file. */
typedef struct rt_deflated {
    rt_file *file;
    uint64_t offset, stored_size;
    uint64_t size; /* Once inflated. */
} rt_deflated;

/* Inflates the first `size` bytes. A damaged stream gives RT_ERR_CORRUPT. */
rt_status rt_inflate_start(const rt_deflated *source, void *bytes, size_t size, rt_error *err);

/* Storage that lives as long as the catalog's keeper. However it is read, it is inflated a few
 * times at most: reads that keep going back are served from a nameless temporary file. */
rt_status rt_inflate_storage(rt_catalog *catalog, const rt_deflated *source, rt_storage **out,
                             rt_error *err);

/* The stream under both. */
typedef struct rt_inflater rt_inflater;

rt_status rt_inflater_new(const rt_deflated *source, rt_inflater **out, rt_error *err);
void rt_inflater_free(rt_inflater *inflater);
/* The next `size` bytes. */
rt_status rt_inflater_read(rt_inflater *inflater, void *bytes, size_t size, rt_error *err);

#endif
