/* Layouts: a mesh, and rules that turn a tensor's name and shape into each rank's shard. */
#ifndef RT_LAYOUT_LAYOUT_H
#define RT_LAYOUT_LAYOUT_H

#include "catalog/catalog.h"
#include "layout/shard.h"
#include "retensor/layout.h"

enum {
    RT_MAX_RANKS = 1 << 16,
    RT_MAX_AXES = 16
};

/* An axis of the mesh. A rank's coordinate along it is rank / stride % size. */
typedef struct rt_axis {
    const char *name;
    int size, stride;
} rt_axis;

/* The axes that cut one dimension, each cutting what the one before it left. */
typedef struct rt_split {
    const rt_axis *axes;
    int count;
} rt_split;

typedef struct rt_layout_rule {
    const char *match;
    const rt_split *splits; /* For the leading dimensions. */
    int split_count;
} rt_layout_rule;

struct rt_layout {
    const char *origin; /* What messages call the layout. */
    rt_axis axes[RT_MAX_AXES];
    int axis_count;
    int rank_count;
    RT_LIST(rt_layout_rule) rules;
    rt_arena arena;
};

/* A layout of one rank with no rules. */
rt_status rt_layout_new(const char *origin, rt_layout **out, rt_error *err);
/* Adds an axis that changes faster than those before it. Add all axes before any rule. */
rt_status rt_layout_add_axis(rt_layout *layout, const char *name, int64_t size, rt_error *err);

/* Fails if a rule matches no tensor. */
rt_status rt_layout_check_rules(const rt_layout *layout, const rt_catalog *catalog, rt_error *err);

/* The rule for a tensor; one that splits nothing if none matches. */
const rt_layout_rule *rt_layout_find(const rt_layout *layout, const char *name);

/* What `rank` holds of `entry`. NULL would mean that the rank has no such tensor at all. */
rt_status rt_layout_shard(const rt_layout *layout, const rt_layout_rule *rule,
                          const rt_entry *entry, int rank, rt_arena *arena, rt_shard **out,
                          rt_error *err);

/* Joins the tensors of each rank's own catalog into full tensors in `out`. */
rt_status rt_layout_assemble(const rt_layout *layout, rt_catalog *const *ranks, rt_catalog *out,
                             rt_error *err);

/* Appends the mesh as "dp=2, tp=4". */
void rt_layout_show_mesh(const rt_layout *layout, rt_text *text);

#endif
