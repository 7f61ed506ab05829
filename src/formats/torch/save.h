/* Writing an archive that torch.load(weights_only=True) opens, at any offset of an output file. */
#ifndef RT_FORMATS_TORCH_SAVE_H
#define RT_FORMATS_TORCH_SAVE_H

#include "formats/output.h"

typedef enum rt_torch_nesting {
    RT_TORCH_NESTED, /* Dicts, lists and tuples, as the key paths say. */
    RT_TORCH_FLAT,   /* One dict of whole names. */
    RT_TORCH_BARE    /* The one tensor, or the one value, is the archive's object. */
} rt_torch_nesting;

/* Arranging and sealing take the same description, and nothing else is kept between them. */
typedef struct rt_torch_save {
    const rt_output_file *file;
    uint64_t offset;
    rt_output_tensor *tensors; /* Of that file. */
    size_t tensor_count;
    const rt_value *values; /* Those that rt_torch_holds() refuses are left out. */
    size_t value_count;
    rt_torch_nesting nesting;
    size_t skipped_keys; /* From the start of each key path, when nested. */
} rt_torch_save;

/* Places the tensors, and gives the size of the whole archive. */
rt_status rt_torch_save_arrange(rt_output *output, const rt_torch_save *save, uint64_t *size,
                                rt_error *err);
/* Writes all of the archive but the tensors' data. */
rt_status rt_torch_save_seal(const rt_torch_save *save, rt_error *err);

/* False for an object that only running its class could rebuild. */
bool rt_torch_holds(const rt_value *value);
/* Notes, in one line, which of the output's values those are. */
rt_status rt_torch_note_dropped(rt_output *output, rt_error *err);

#endif
