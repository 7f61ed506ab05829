/* A checkpoint is a catalog that the public interface can describe and jobs can read. */
#ifndef RT_JOBS_CHECKPOINT_H
#define RT_JOBS_CHECKPOINT_H

#include "catalog/expansion.h"

struct rt_checkpoint {
    rt_catalog *catalog;
    rt_checkpoint_info info;
};

/* Takes over a finished catalog, and frees it on failure. */
rt_status rt_checkpoint_wrap(rt_catalog *catalog, rt_checkpoint **out, rt_error *err);

#endif
