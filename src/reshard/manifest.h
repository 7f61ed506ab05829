/* Manifests: a rank's catalog as bytes, from which the others learn what it holds. */
#ifndef RT_RESHARD_MANIFEST_H
#define RT_RESHARD_MANIFEST_H

#include "catalog/catalog.h"

/* Appends the names, dtypes, shapes and boxes. The size is a multiple of 8. */
rt_status rt_manifest_write(const rt_catalog *catalog, rt_text *out, rt_error *err);

/* Adds those of `rank` to `out`, with pieces that cannot be read. `bytes` is aligned to 8. */
rt_status rt_manifest_read(const void *bytes, size_t size, int rank, rt_catalog *out,
                           rt_error *err);

/* What stands for memory of another rank, in pieces that serve only to plan. */
rt_storage *rt_storage_elsewhere(void);

#endif
