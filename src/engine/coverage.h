/* Which pieces of a tensor are replicas, and whether the others cover it. */
#ifndef RT_ENGINE_COVERAGE_H
#define RT_ENGINE_COVERAGE_H

#include "catalog/entry.h"

/* An entry's pieces, sorted by box, so that replicas follow the lowest rank's copy. */
typedef struct rt_operand {
    const rt_entry *entry;
    const rt_piece **pieces;
    size_t count;
} rt_operand;

/* Sorts an entry's pieces into an operand. */
rt_status rt_operand_new(rt_arena *arena, const rt_entry *entry, rt_operand *out, rt_error *err);
bool rt_operand_is_replica(const rt_operand *operand, size_t index);
/* Fails unless the pieces hold each element exactly once, replicas aside. */
rt_status rt_operand_prove_cover(const rt_operand *operand, rt_error *err);

#endif
