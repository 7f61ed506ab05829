/* Conversions that only the library itself starts. */
#ifndef RT_JOBS_CONVERT_H
#define RT_JOBS_CONVERT_H

#include "catalog/catalog.h"
#include "layout/range.h"
#include "retensor/jobs.h"

/* Writes `source` as one rank's file in `folder`, beside those that other processes are writing.
 * `flags` are RT_CONVERT_* bits. */
rt_status rt_convert_part(const rt_catalog *source, const rt_rank_part *part, const char *folder,
                          uint32_t flags, const rt_run_opts *run, rt_error *err);

#endif
