/* Where an output goes, and whether it may go there. */
#ifndef RT_JOBS_DESTINATION_H
#define RT_JOBS_DESTINATION_H

#include "formats/output.h"

typedef enum rt_occupant {
    RT_OCCUPANT_NONE,
    RT_OCCUPANT_EMPTY_FOLDER,
    RT_OCCUPANT_CHECKPOINT
} rt_occupant;

typedef struct rt_destination {
    const char *path;   /* With no final slash; for a link to a folder, that folder. */
    const char *parent; /* It may not exist yet. */
    rt_occupant occupant;
} rt_destination;

/* Looks at what is at the output's destination. Fails if that may not be replaced: without `force`
 * anything but an empty folder, and with it the source, or more than one checkpoint. */
rt_status rt_destination_check(const rt_output *output, bool force, rt_arena *arena,
                               rt_destination *out, rt_error *err);

/* Fails if the output's files need more than the file system has, or than the process may write. */
rt_status rt_destination_check_space(const rt_destination *destination, const rt_output *output,
                                     rt_arena *arena, rt_error *err);

#endif
