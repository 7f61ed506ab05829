/* Rank files: plain safetensors files that describe their own place in a set, as
 * docs/rank-format.md specifies. */
#ifndef RT_FORMATS_SAFETENSORS_RANKS_H
#define RT_FORMATS_SAFETENSORS_RANKS_H

#include "formats/output.h"

#define RT_RANK_KEY "retensor"
#define RT_RANK_VERSION 1
#define RT_RANK_FILE_NAME "rank-%05d-of-%05d.safetensors"

/* The entry's last member. Its value covers the text before it, and then the tensors. */
#define RT_RANK_CHECK_MEMBER ",\"check\":\""

/* Appends one tensor's part of what the check covers. */
void rt_rank_describe_tensor(rt_text *text, const rt_entry *entry, const int64_t *local_shape);

/* rank_write.c: each file's state is its tensors, in the order of their names. */

/* A hash of the layout and of every rank's CRCs. */
rt_status rt_rank_set_id(const rt_output *output, uint64_t *set, rt_error *err);
rt_status rt_rank_entry_build(const rt_output *output, const rt_output_file *file, uint64_t set,
                              rt_text *entry, rt_error *err);

/* rank_file.c */

typedef struct rt_rank_tensor {
    const rt_entry *local;
    int ndim;
    const int64_t *shape;  /* Of the full tensor. */
    const rt_shard *shard; /* NULL if the tensor is a range. */
    rt_range range;
} rt_rank_tensor;

/* A rank file's entry. It lives in the arena of the file's catalog. */
typedef struct rt_rank_file {
    int rank, rank_count; /* A count of 0 means that the file has no entry. */
    const char *set, *mesh;
    rt_rank_tensor *tensors; /* In the catalog's order. */
} rt_rank_file;

/* Takes the entry out of the metadata of a file that was just read, checks it, and gives each
 * tensor's storage its CRC. */
rt_status rt_rank_file_read(rt_catalog *catalog, rt_rank_file *out, rt_error *err);

/* The same for a file that was opened without its set. If it is one of several ranks, the catalog
 * keeps its slices and is marked as partial. */
rt_status rt_rank_file_read_alone(rt_catalog *catalog, rt_error *err);

/* rank_set.c */

/* Reads `files` as a set, if any of them is a rank file. */
rt_status rt_rank_set_read(const rt_listing *files, rt_catalog *catalog, bool *is_set,
                           rt_error *err);

#endif
