/* What an rt_flat records. */
#ifndef RT_PARAMS_FLAT_H
#define RT_PARAMS_FLAT_H

#include "retensor/flat.h"
#include "tensor/tensor.h"

typedef enum rt_flat_side {
    RT_FLAT_WEIGHTS,
    RT_FLAT_GRADS,
    RT_FLAT_SIDES
} rt_flat_side;

typedef struct rt_flat_group {
    rt_dtype dtype;
    rt_device *device;
    int64_t used, length;              /* Without the padding, and with it. */
    rt_tensor *buffers[RT_FLAT_SIDES]; /* There may be none for gradients. */
} rt_flat_group;

/* One item of the caller's list. */
typedef struct rt_flat_slot {
    rt_tensor *parameter;
    size_t group;
    int64_t offset;
    size_t last_tied;                 /* Slots that share a range have the same. */
    rt_tensor *places[RT_FLAT_SIDES]; /* Dense views of its range in each buffer. */
} rt_flat_slot;

struct rt_flat {
    rt_flat_slot *slots;
    size_t count;
    RT_LIST(rt_flat_group) groups;
};

/* Like rt_flat_check(), for one side. */
rt_status rt_flat_check_side(const rt_flat *flat, rt_flat_side side, rt_error *err);

/* Where part `rank` of a group starts, and its length. Refuses parts that would be unequal. */
rt_status rt_flat_part_range(const rt_flat *flat, size_t group, int rank, int rank_count,
                             int64_t *first, int64_t *length, rt_error *err);

#endif
