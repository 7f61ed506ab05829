/* Counts the tensors that one remark applies to, so that they share a note. */
#ifndef RT_BASE_TALLY_H
#define RT_BASE_TALLY_H

#include "base/text.h"

/* Zero is empty. The first few names are borrowed. */
typedef struct rt_tally {
    size_t count;
    const char *names[3];
} rt_tally;

void rt_tally_add(rt_tally *tally, const char *name);

/* Adds "ORIGIN: REMARK: a, b, c and 4 more", unless the tally is empty. */
rt_status rt_tally_note(const rt_tally *tally, const char *origin, const char *remark,
                        rt_notes *notes, rt_error *err);

#endif
