/* Whole or nothing. An output is written in a hidden folder beside its destination, and takes the
 * destination's place in one rename. */
#ifndef RT_JOBS_STAGING_H
#define RT_JOBS_STAGING_H

#include "jobs/destination.h"

/* Zero is a staging that has not begun. */
typedef struct rt_staging {
    const char *folder;
    const char *content; /* The file or folder that becomes the destination. */
    int lock; /* Held while we live, which is how a later run tells us from a dead one. */
    bool durable;
    RT_LIST(const char *) made_parents, made_folders;
    rt_arena arena;
} rt_staging;

/* Clears what dead runs left beside the destination; or, where other machines are writing there and
 * their locks may not reach this one, `only_own`: what they left on the way to this destination. */
rt_status rt_staging_sweep(const rt_destination *destination, bool only_own, rt_arena *arena,
                           rt_error *err);

/* Creates the output's files, and any missing folders above the destination. */
rt_status rt_staging_begin(rt_staging *staging, const rt_destination *destination,
                           const rt_output *output, bool durable, rt_error *err);

/* Waits for the files to reach the disk, if the staging is durable, and closes them. */
rt_status rt_staging_flush(rt_staging *staging, const rt_output *output, rt_error *err);

rt_status rt_staging_commit(rt_staging *staging, const rt_destination *destination, rt_error *err);

/* Removes whatever is left: the new output if it was not committed, or else the old one. */
void rt_staging_end(rt_staging *staging);

#endif
