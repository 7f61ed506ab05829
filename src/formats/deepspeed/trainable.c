/* Cuts flat buffers into the parameters of param_shapes, a dict of names and sizes for each group.
 *
 * Stages 1 and 2 join a group's parameters, pad the whole to a multiple of twice the ranks, and
 * give each rank a part. Stage 3 pads and cuts each parameter on its own, and a rank's buffers hold
 * its slices one after another. */
#include "formats/deepspeed/zero.h"

#include "base/numbers.h"

typedef struct parameter {
    const char *name;
    int ndim;
    int64_t shape[RT_MAX_DIMS];
    int64_t share; /* What it takes of each tape. */
} parameter;

/* The parameters of some groups, and the tapes that hold them: one for a group in stages 1 and 2,
 * and one for each rank in stage 3. */
typedef struct cutter {
    rt_zero *zero;
    const char *key;
    const rt_node *groups;
    size_t first_group, end_group;
    rt_zero_tape *tapes;
    int tape_count;
} cutter;

/* Before DeepSpeed had groups, there was one dict. */
static const rt_node *group_of(const rt_node *groups, size_t index)
{
    return rt_node_dict(groups) && !index ? groups : rt_node_item(groups, index);
}

static rt_status read_parameter(const cutter *cut, const rt_node *group, size_t index,
                                parameter *out, rt_error *err)
{
    out->name = rt_node_text(rt_node_key(group, index));
    out->ndim = rt_node_sizes(rt_node_value(group, index), RT_MAX_DIMS, out->shape);
    if (!out->name || out->ndim < 0 || rt_shape_check(RT_F32, out->ndim, out->shape, NULL) != RT_OK)
        return rt_zero_malformed(&cut->zero->model, "param_shapes", err);
    out->share = rt_ceil_div(rt_volume(out->ndim, out->shape), cut->tape_count);
    return RT_OK;
}

/* A moment that the optimizer does not keep for this parameter gives no entry. */
static rt_status add_entry(const cutter *cut, const parameter *param, rt_entry **out, rt_error *err)
{
    rt_zero *zero = cut->zero;
    rt_dtype dtype = rt_zero_tape_dtype(&cut->tapes[0]);
    *out = NULL;
    if (!dtype)
        return RT_OK;
    const char *name =
        cut->key ? rt_arena_format(&zero->scratch, err, "optimizer.%s.%s", param->name, cut->key)
                 : param->name;
    if (!name)
        return RT_ERR_NOMEM;
    return rt_catalog_add(zero->catalog, &(rt_label){name}, dtype, param->ndim, param->shape, out,
                          err);
}

static rt_status mismatch(const cutter *cut, int tape, const char *relation, rt_error *err)
{
    const rt_zero *zero = cut->zero;
    rt_error_set(err, RT_ERR_FORMAT, "%s: the optimizer files' %s of %s %zu are %s than ",
                 zero->folder->path, cut->key ? cut->key : "fp32 weights",
                 zero->is_stage3 ? "rank" : "group",
                 zero->is_stage3 ? (size_t)tape : cut->first_group, relation);
    rt_error_append(err, "the parameters in %s; %s", rt_path_base(zero->model.path),
                    cut->key ? "only moments with an element for each weight can be read"
                             : "are they from different saves, or offloaded to NVMe?");
    return RT_ERR_FORMAT;
}

static rt_status cut_group(const cutter *cut, const rt_node *group, int64_t *left, rt_error *err)
{
    for (size_t i = 0; i < rt_node_pair_count(group); i++) {
        parameter param;
        rt_entry *entry;
        RT_TRY(read_parameter(cut, group, i, &param, err));
        if (param.share > *left)
            return mismatch(cut, 0, "fewer", err);
        *left -= param.share;
        RT_TRY(add_entry(cut, &param, &entry, err));
        for (int t = 0; t < cut->tape_count; t++)
            RT_TRY(rt_zero_tape_take(&cut->tapes[t], param.share, cut->zero->catalog, entry,
                                     t * param.share, err));
    }
    return RT_OK;
}

static rt_status cut_groups(const cutter *cut, int64_t most_padding, rt_error *err)
{
    int64_t left = rt_zero_tape_length(&cut->tapes[0]);
    for (int t = 1; t < cut->tape_count; t++) {
        int64_t length = rt_zero_tape_length(&cut->tapes[t]);
        if (length != left)
            return length < left ? mismatch(cut, t, "fewer", err) : mismatch(cut, t, "more", err);
    }
    for (size_t group = cut->first_group; group < cut->end_group; group++)
        RT_TRY(cut_group(cut, group_of(cut->groups, group), &left, err));
    return left > most_padding ? mismatch(cut, 0, "more", err) : RT_OK;
}

static rt_status cut_stage3(rt_zero *zero, size_t series, const rt_node *groups, size_t group_count,
                            rt_error *err)
{
    rt_zero_tape *tapes =
        rt_arena_alloc(&zero->scratch, (size_t)zero->rank_count, sizeof *tapes, err);
    if (!tapes)
        return RT_ERR_NOMEM;
    for (int rank = 0; rank < zero->rank_count; rank++) {
        const rt_zero_flat *flats = &zero->ranks[rank][series * zero->buffer_count];
        tapes[rank] = (rt_zero_tape){flats, flats + zero->buffer_count};
    }
    return cut_groups(
        &(cutter){zero, zero->keys[series], groups, 0, group_count, tapes, zero->rank_count}, 0,
        err);
}

static rt_status cut_stage2(rt_zero *zero, size_t series, const rt_node *groups, rt_error *err)
{
    rt_zero_flat *parts =
        rt_arena_alloc(&zero->scratch, (size_t)zero->rank_count, sizeof *parts, err);
    if (!parts)
        return RT_ERR_NOMEM;
    for (size_t group = 0; group < zero->buffer_count; group++) {
        for (int rank = 0; rank < zero->rank_count; rank++)
            parts[rank] = zero->ranks[rank][series * zero->buffer_count + group];
        rt_zero_tape tape = {parts, parts + zero->rank_count};
        RT_TRY(cut_groups(&(cutter){zero, zero->keys[series], groups, group, group + 1, &tape, 1},
                          2 * zero->rank_count - 1, err));
    }
    return RT_OK;
}

rt_status rt_zero_add_series(rt_zero *zero, size_t series, rt_error *err)
{
    const rt_node *groups = rt_node_get(zero->model.root, "param_shapes");
    size_t count = rt_node_dict(groups) ? 1 : rt_node_length(groups);
    if (!count)
        return rt_zero_malformed(&zero->model, "param_shapes", err);
    if (zero->is_stage3)
        return cut_stage3(zero, series, groups, count, err);
    if (count != zero->buffer_count)
        return rt_fail(err, RT_ERR_FORMAT,
                       "%s: has %zu parameter groups, but the optimizer files have %zu; are they "
                       "from different saves?",
                       zero->model.path, count, zero->buffer_count);
    return cut_stage2(zero, series, groups, err);
}
