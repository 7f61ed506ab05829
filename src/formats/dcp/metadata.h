/* One metadata file, parsed:
 *
 *   state_dict_metadata  name -> BytesStorageMetadata
 *                              | TensorStorageMetadata {properties, size, chunks}
 *   each chunk           {offsets, sizes}
 *   storage_data         MetadataIndex {fqn, offset} -> {relative_path, offset, length}
 *   planner_data         name -> the keys that were joined to make it */
#ifndef RT_FORMATS_DCP_METADATA_H
#define RT_FORMATS_DCP_METADATA_H

#include "catalog/catalog.h"
#include "containers/pickle.h"

typedef struct rt_dcp_metadata {
    const char *path;
    const rt_node *items; /* The state_dict_metadata. */
    struct rt_dcp_record *records;
    size_t record_count;
    rt_map key_paths;
    rt_arena arena;
} rt_dcp_metadata;

/* Where one item lies. The name stays inside the folder. */
typedef struct rt_dcp_range {
    const char *file_name;
    uint64_t offset, size;
} rt_dcp_range;

/* Free `out` even on failure. */
rt_status rt_dcp_metadata_read(rt_file *file, rt_dcp_metadata *out, rt_error *err);
void rt_dcp_metadata_free(rt_dcp_metadata *metadata);

/* Finds the chunk that starts at `offsets`, or with NULL, the plain value. */
rt_status rt_dcp_metadata_locate(const rt_dcp_metadata *metadata, const char *name,
                                 const rt_node *offsets, rt_dcp_range *out, rt_error *err);
bool rt_dcp_metadata_has(const rt_dcp_metadata *metadata, const char *name, const rt_node *offsets);

/* The name with its keys, which live as long as the metadata. */
rt_status rt_dcp_metadata_label(rt_dcp_metadata *metadata, const char *name, rt_label *out,
                                rt_error *err);

#endif
