/* What a rank tells the others of its tensors: all that its catalog holds, but for the data. */
#ifndef RT_PARAMS_OUTLINE_H
#define RT_PARAMS_OUTLINE_H

#include "catalog/catalog.h"

void rt_outline_write(const rt_catalog *catalog, rt_text *outline);

/* Fills `catalog` from what rt_outline_write() gave, which is trusted. Reading the tensors fails.
 */
rt_status rt_outline_read(const unsigned char *outline, rt_catalog *catalog, rt_error *err);

/* What stands for the memory of another rank, in such tensors. */
rt_storage *rt_storage_elsewhere(void);

#endif
