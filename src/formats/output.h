/* An output in the making. A format arranges it as files, and gives each tensor of `target` the
 * pieces that say where its elements go; the engine then fills those from the source. */
#ifndef RT_FORMATS_OUTPUT_H
#define RT_FORMATS_OUTPUT_H

#include "formats/format.h"
#include "layout/layout.h"
#include "layout/range.h"

/* What one file holds of one tensor. */
typedef struct rt_output_tensor {
    rt_entry *entry;       /* Of the target catalog. */
    const rt_shard *shard; /* NULL for the whole tensor. */
    const int64_t *shape;  /* As the file holds it. */
    uint64_t size;
    /* Set by rt_output_place(). */
    uint64_t offset;
    rt_storage *storage;
} rt_output_tensor;

typedef struct rt_output_file {
    const char *name; /* Within the folder, and may name a subfolder. NULL for a lone file. */
    rt_file *file;
    uint64_t size; /* For the format to set. */
    int rank;
    RT_LIST(rt_output_tensor) tensors;
    rt_storage *copy_of; /* Set if the file is a plain copy, and no business of the format's. */
    void *state;         /* The format's own, in the target's arena. */
} rt_output_file;

struct rt_output {
    const char *destination;
    bool is_folder;
    const rt_layout *layout;  /* Or NULL. */
    const rt_rank_part *part; /* Set if the lone file is one rank's part of flat buffers. */
    uint64_t max_file_size;   /* 0 becomes the default. */
    const rt_catalog *source;
    /* The source's entries and values, in their final dtypes and with no pieces yet. What the
     * output cannot hold goes in its notes. */
    rt_catalog *target;
    RT_LIST(rt_output_file *) files;
    rt_fileset *fileset;
    bool is_divided_by_size; /* For a format to set, if it heeds `max_file_size`. */
};

/* For an output whose fields up to `source` are set, and the rest zero. Free it even on failure. */
rt_status rt_output_arrange(rt_output *output, const rt_format *format, rt_error *err);
void rt_output_free(rt_output *output);

/* For formats. A NULL `name` is the destination itself. */

rt_status rt_output_add_file(rt_output *output, const char *name, rt_output_file **out,
                             rt_error *err);
/* A small file with a copy of `text`. */
rt_status rt_output_add_text(rt_output *output, const char *name, const rt_text *text,
                             rt_error *err);

rt_status rt_output_assign(rt_output_file *file, rt_entry *entry, const rt_shard *shard,
                           rt_error *err);
/* Adds a file with every tensor. */
rt_status rt_output_add_whole_file(rt_output *output, const char *name, rt_error *err);
/* Assigns each tensor's shards under the layout to the output's first files, one for each rank. */
rt_status rt_output_assign_ranks(rt_output *output, rt_error *err);
/* Adds those files first, as rank-00000-of-00004.ENDING and so on. `ending` has its dot. */
rt_status rt_output_add_rank_files(rt_output *output, const char *ending, rt_error *err);

/* Says that the tensor lies at `offset` of its file, in row-major order. If the format `wants_crc`,
 * it finds that in `tensor->storage` when it seals. */
rt_status rt_output_place(rt_output *output, const rt_output_file *file, rt_output_tensor *tensor,
                          uint64_t offset, bool wants_crc, rt_error *err);

/* Notes, in one line, that the format has no place for the source's plain values. */
rt_status rt_output_drop_values(rt_output *output, const char *format, rt_error *err);
/* The same for the source's metadata. */
rt_status rt_output_drop_metadata(rt_output *output, const char *format, rt_error *err);

#endif
