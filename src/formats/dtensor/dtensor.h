/* One torch.save file for each rank, whose tensors are DTensors or ShardedTensors. Both kinds carry
 * their full size and their own place in it, so names only help to find a missing file. */
#ifndef RT_FORMATS_DTENSOR_DTENSOR_H
#define RT_FORMATS_DTENSOR_DTENSOR_H

#include "formats/format.h"

extern const rt_format rt_format_dtensor;

/* Reads any torch.save file. If it holds one rank's part of a model, the catalog is marked as
 * partial. */
rt_status rt_dtensor_read_alone(rt_file *file, rt_catalog *catalog, rt_error *err);

#endif
