/* Applies a conversion's options to a catalog, in the documented order. */
#ifndef RT_JOBS_REWRITE_H
#define RT_JOBS_REWRITE_H

#include "catalog/catalog.h"
#include "retensor/jobs.h"

/* Each rule's result borrows from the one before, so all are kept. */
typedef struct rt_rewrite {
    const rt_catalog *result;
    RT_LIST(rt_catalog *) stages;
    double parts_made; /* By rules files. */
} rt_rewrite;

/* Free `out` even on failure. */
rt_status rt_rewrite_run(const rt_catalog *source, const rt_convert_opts *opts, rt_rewrite *out,
                         rt_error *err);
void rt_rewrite_free(rt_rewrite *rewrite);

#endif
