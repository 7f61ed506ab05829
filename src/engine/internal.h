/* What the planner hands to the executor. */
#ifndef RT_ENGINE_INTERNAL_H
#define RT_ENGINE_INTERNAL_H

#include "base/numbers.h"
#include "engine/coverage.h"
#include "engine/ledger.h"
#include "engine/plan.h"
#include "kernels/kernels.h"
#include "retensor/device.h"

/* A task of this size costs far more than handing it out, and still fits a core's cache. */
#define RT_TASK_BYTES (256 * RT_KIB)

/* A box of one tensor, moved one band at a time. */
typedef struct rt_transfer {
    rt_operand from;
    rt_operand to;     /* The destination; or for a visit, the second tensor if there is one. */
    rt_operand scales; /* Of a source that is dequantised. */
    bool casts;
    bool is_visit;
    rt_band_visitor visit;
    void *context;
    const int64_t *start, *extent;
    const int64_t *origin; /* For messages: where the entries lie in a larger tensor, or NULL. */
    const int64_t *band;   /* The extent of each band, except at the far edges. */
    size_t second_buffer;  /* Where it starts in a worker's memory. */
    size_t scale_buffer;   /* Likewise: `scale_room` in f32, then two copies as they are stored. */
    size_t scale_room;
    uint64_t bands_end; /* Bands are numbered through all transfers, and ours end here. */
} rt_transfer;

/* Adjacent elements of host memory need no band: they go straight to their place. */
typedef struct rt_stretch {
    const unsigned char *from; /* NULL for zeros. */
    unsigned char *to;
    size_t count;
    rt_dtype from_dtype, to_dtype;
    const char *name;
} rt_stretch;

/* The copies that one device does by itself. */
typedef struct rt_offload {
    rt_device *device; /* One reference. */
    RT_LIST(rt_device_copy) copies;
    RT_LIST(const char *) names; /* One for each copy. */
    bool is_prepared;
    void *batch;
} rt_offload;

/* One thread's buffers. */
typedef struct rt_workspace {
    rt_ledgers *ledgers;
    unsigned char *stage; /* For storage whose order differs from the band's. */
    size_t stage_size;
    unsigned char *bands;
} rt_workspace;

struct rt_plan {
    rt_run_opts opts; /* With defaults filled in. */
    size_t stage_size, band_limit;
    rt_damage_fn on_damage;
    void *damage_context;

    RT_LIST(rt_stretch) stretches;
    RT_LIST(size_t) batch_ends; /* Stretches are handed out in batches of about RT_TASK_BYTES. */
    size_t open_batch_bytes;
    RT_LIST(rt_transfer) transfers;
    RT_LIST(rt_offload) offloads;
    uint64_t band_count, total_bytes;
    uint64_t offloaded_bytes; /* A part of the total. */
    size_t band_memory;       /* The most that any transfer needs. */
    rt_ledgers ledgers;
    bool keeps_all_ledgers;

    rt_workspace *workspaces; /* NULL until the plan is finished. */
    unsigned worker_count;
    bool borrows_buffers;
    rt_plan_totals totals;
    rt_arena arena;
};

/* stretch.c */

rt_status rt_stretches_close_batch(rt_plan *plan, rt_error *err);

/* packed.c */

/* Describes two entries of one packed dtype as bytes. `*b` may be NULL. */
rt_status rt_entries_as_bytes(rt_arena *arena, const rt_entry **a, const rt_entry **b,
                              rt_error *err);

/* offload.c */

/* Gives a transfer to the device that holds both its sides, if there is one and it takes it. */
rt_status rt_offload_try(rt_plan *plan, const rt_transfer *transfer, bool *taken, rt_error *err);
rt_status rt_offloads_prepare(rt_plan *plan, rt_error *err);
rt_status rt_offloads_run(const rt_plan *plan, rt_error *err);
void rt_offloads_free(rt_plan *plan);

/* band_shape.c */

/* Chooses a band of at most `limit` elements for a transfer. */
void rt_band_shape(const rt_transfer *transfer, int64_t limit, int64_t *band);

/* access.c: these move the box `part` between a piece and its place in the row-major `band`. */

rt_status rt_piece_load(const rt_workspace *space, const rt_entry *entry, const rt_piece *piece,
                        const rt_box *part, const rt_box *band, void *elements, rt_error *err);
rt_status rt_piece_store(const rt_workspace *space, const rt_entry *entry, const rt_piece *piece,
                         const rt_box *part, const rt_box *band, const void *elements,
                         rt_error *err);

/* scales.c */

/* The box of a weight's scales that serves a box of its elements. */
void rt_scales_box(const rt_entry *weight, const int64_t *start, const int64_t *extent,
                   rt_box *out);
/* The most scales that a band of this extent can need, wherever it starts. */
int64_t rt_scales_per_band(const rt_entry *weight, const int64_t *band);

/* A band of a weight and its scales, both in row-major order. */
typedef struct rt_scaled_band {
    const rt_entry *weight;
    const rt_box *box;
    const unsigned char *elements;
    rt_box scale_box;
    const float *scales;
} rt_scaled_band;

/* Returns whether a value overflowed. */
bool rt_band_dequantise(const rt_scaled_band *band, rt_dtype dtype, unsigned char *to);
/* The place of the first element that did, and its exact value. */
int64_t rt_band_find_scaled_overflow(const rt_scaled_band *band, rt_dtype dtype, double *value);

/* band.c */

/* Runs a transfer's band number `index`, and adds its source bytes to `*bytes`. */
rt_status rt_band_run(const rt_plan *plan, const rt_workspace *space, const rt_transfer *transfer,
                      uint64_t index, uint64_t *bytes, rt_error *err);
rt_status rt_stretch_run(const rt_plan *plan, const rt_stretch *stretch, uint64_t *bytes,
                         rt_error *err);

#endif
