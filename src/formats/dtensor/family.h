/* Families: files whose names differ only in the number of their rank. */
#ifndef RT_FORMATS_DTENSOR_FAMILY_H
#define RT_FORMATS_DTENSOR_FAMILY_H

#include "base/folder.h"

#include <stdint.h>

typedef struct rt_family {
    rt_listing files;    /* In the order of their numbers. */
    size_t number_at;    /* Where the number starts in each name. */
    int64_t named_count; /* The number of ranks, if the names give it; else 0. */
} rt_family;

typedef struct rt_families {
    rt_family *items;
    size_t count;
} rt_families;

/* Groups the files of a folder that are named like one rank's torch.save. */
rt_status rt_families_find(rt_arena *arena, const rt_listing *folder, rt_families *out,
                           rt_error *err);

/* Names the first file that is missing, unless the family has each of at least `rank_count` ranks
 * once. Then its files are the ranks in order. */
rt_status rt_family_check(const rt_family *family, int64_t rank_count, rt_error *err);

#endif
