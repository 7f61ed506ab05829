/* Loading from a tree: the table of loads in docs/c-guide.md under each mode, then names, shapes,
 * the hook and shared memory. */
#include "support/faults.h"
#include "support/modules.h"

#include "base/error.h"

#include <string.h>

typedef struct fixture {
    rt_load_opts opts;
    bool assigns, swaps, keeps_handles;
    rt_tree *module, *source;
    rt_tensor *held, *given;
    rt_report *report;
} fixture;

static int set_up(void **state)
{
    static fixture f;
    f = (fixture){*(const rt_load_opts *)*state, .module = small_module(), .source = new_dict()};
    f.assigns = f.opts.flags & RT_LOAD_ASSIGN;
    f.swaps = f.opts.policy == RT_POLICY_SWAP;
    f.keeps_handles = !f.assigns || f.swaps;
    f.held = rt_tensor_retain(rt_tree_tensor(f.module, "fc.weight"));
    f.given =
        give(f.source, "fc.weight", counting_tensor(RT_F64, SHAPE(2, 3), DIMS(1, 2), NULL, 11));
    give(f.source, "steps", COUNTING(RT_F32, 20.75, 2));
    *state = &f;
    return 0;
}

static int tear_down(void **state)
{
    fixture *f = *state;
    rt_tensor_release(f->held);
    rt_report_free(f->report);
    rt_tree_free(f->module), rt_tree_free(f->source);
    return 0;
}

static rt_status load(fixture *f)
{
    rt_report_free(f->report);
    return rt_module_load_tree(f->module, f->source, &f->opts, &f->report, &test_error);
}

static void require_refusal(fixture *f, rt_status status, const char *words)
{
    uint64_t before = fingerprint(f->module);
    require_error(load(f), status, words);
    require(fingerprint(f->module) == before && !f->report);
}

static rt_tensor *at(const fixture *f, const char *path)
{
    return rt_tree_tensor(f->module, path);
}

static void handles_memory_dtypes_and_attributes(void **state)
{
    fixture *f = *state;
    void *memory = rt_tensor_data(f->held);
    uint64_t before = fingerprint(f->module), source_before = fingerprint(f->source);
    for_each_failed_allocation (load(f))
        assert_int_equal(fingerprint(f->module), before);

    rt_tensor *weight = at(f, "fc.weight"), *grad = rt_tensor_grad(weight);
    require(counts_from(weight, 11) && has_weight_attributes(weight, f->held));
    require((weight == f->held) == f->keeps_handles);
    assert_ptr_equal(rt_tensor_data(weight), f->assigns ? rt_tensor_data(f->given) : memory);
    assert_int_equal(rt_tensor_dtype(weight), f->assigns ? RT_F64 : RT_F32);
    require(counts_from(at(f, "steps"), f->assigns ? 20.75 : 20));
    require(f->assigns ? !grad : counts_from(grad, 101));
    require(f->keeps_handles || (counts_from(f->held, 1) && rt_tensor_grad(f->held)));
    require(fingerprint(f->source) == source_before && !rt_tensor_requires_grad(f->given));
}

static void the_device_is_the_modules_unless_assigned(void **state)
{
    fixture *f = *state;
    sealed_device device;
    sealed_open(&device);
    rt_module_opts there = {sizeof there, .device = device.handle};
    require_ok(rt_module_convert(f->module, &there, &test_error));
    require_ok(load(f));
    rt_tensor *weight = at(f, "fc.weight");
    assert_ptr_equal(rt_tensor_device(weight), f->assigns ? rt_device_host() : device.handle);
    require(counts_from(weight, 11));
    tear_down(state);
    *f = (fixture){0};
    sealed_close(&device);
}

static void ties_stay_and_the_last_name_wins(void **state)
{
    fixture *f = *state;
    give(f->module, "head", rt_tensor_retain(f->held));
    give(f->module, "alias", alias_of(f->held));
    for (int names = 1; names <= 2; names++) {
        require_ok(load(f));
        assert_ptr_equal(at(f, "head"), at(f, "fc.weight"));
        assert_ptr_equal(rt_tensor_data(at(f, "alias")), rt_tensor_data(at(f, "head")));
        require(counts_from(at(f, "head"), names == 1 ? 11 : 31));
        if (names == 1)
            give(f->source, "head", COUNTING(RT_F32, 31, 2, 3));
    }
}

static void meta_is_materialised_only_by_assigning(void **state)
{
    fixture *f = *state;
    rt_module_opts to_meta = {sizeof to_meta, .device = rt_device_meta()};
    require_ok(rt_module_convert(f->module, &to_meta, &test_error));
    require_ok(load(f));
    const rt_report_info *info = rt_report_describe(f->report);
    if (f->assigns) {
        require(counts_from(at(f, "fc.weight"), 11) && !info->note_count);
    } else {
        assert_ptr_equal(rt_tensor_device(at(f, "fc.weight")), rt_device_meta());
        require(info->note_count == 2 && strstr(info->notes[0], "'fc.weight' stays on meta"));
    }
}

static void a_meta_source_can_only_be_assigned(void **state)
{
    fixture *f = *state;
    rt_module_opts to_meta = {sizeof to_meta, .device = rt_device_meta()};
    require_ok(rt_module_convert(f->source, &to_meta, &test_error));
    if (!f->assigns) {
        require_refusal(f, RT_ERR_ARG, "'fc.weight' is on meta");
        return;
    }
    require_ok(load(f));
    assert_ptr_equal(rt_tensor_device(at(f, "fc.weight")), rt_device_meta());
}

static void views_follow_go_stale_or_refuse(void **state)
{
    fixture *f = *state;
    rt_tensor *view = view_of(at(f, "steps"));
    if (f->swaps)
        require_refusal(f, RT_ERR_ARG, "'steps' cannot be swapped");
    else
        require_ok(load(f));
    require_values(view, f->assigns || f->swaps ? 7 : 20);
    rt_tensor_release(view);
}

static void integers_cannot_be_assigned_to_a_trainable_tensor(void **state)
{
    fixture *f = *state;
    rt_module_opts to_integers = {sizeof to_integers, RT_MODULE_CAST_ALL, .dtype = RT_I32};
    require_ok(rt_module_convert(f->source, &to_integers, &test_error));
    if (f->assigns)
        require_refusal(f, RT_ERR_ARG, "'fc.weight' requires a gradient");
    else
        require(load(f) == RT_OK && counts_from(f->held, 11));
}

static rt_status hook(void *context, const char *name, const rt_tensor *destination,
                      const rt_tensor *source, bool assign, rt_tensor **out, rt_error *err)
{
    const fixture *f = context;
    require(assign == f->assigns && destination == at(f, name));
    require(counts_from(f->held, 1));
    if (destination != f->held)
        return RT_OK;
    require(rt_tensor_dtype(source) == RT_F64 && counts_from(source, 11));
    return rt_tensor_clone(source, RT_BF16, NULL, NULL, out, err);
}

static rt_status bad_hook(void *fault, const char *name, const rt_tensor *destination,
                          const rt_tensor *source, bool assign, rt_tensor **out, rt_error *err)
{
    (void)assign;
    if (strcmp(name, "steps") != 0)
        return RT_OK;
    if (*(const int *)fault == 2)
        return rt_fail(err, RT_ERR_FORMAT, "no thanks");
    *out = (rt_tensor *)(*(const int *)fault ? source : destination);
    return RT_OK;
}

static void the_hook_chooses_the_replacement(void **state)
{
    fixture *f = *state;
    f->opts.module_load = bad_hook;
    for (int fault = 0; fault < 3; fault++) {
        f->opts.context = &fault;
        require_refusal(f, fault == 2 ? RT_ERR_FORMAT : RT_ERR_ARG,
                        fault == 2 ? "tensor 'steps': no thanks" : "one of its own arguments");
    }
    f->opts.module_load = hook;
    f->opts.context = f;
    uint64_t before = fingerprint(f->module);
    for_each_failed_allocation (load(f))
        assert_int_equal(fingerprint(f->module), before);
    rt_tensor *weight = at(f, "fc.weight");
    require(rt_tensor_dtype(weight) == RT_BF16 && counts_from(weight, 11));
    require((weight == f->held) == f->swaps && has_weight_attributes(weight, f->held));
    require(counts_from(at(f, "steps"), f->assigns ? 20.75 : 20));
}

static void the_swap_flag_counts_and_the_overwrite_flag_does_not(void **state)
{
    fixture *f = *state;
    rt_tensor *view = view_of(f->held);
    rt_set_overwrite_module_params_on_conversion(true);
    rt_set_swap_module_params_on_conversion(true);
    require_refusal(f, RT_ERR_ARG, "cannot be swapped");
    rt_set_swap_module_params_on_conversion(false);
    require_ok(load(f));
    rt_set_overwrite_module_params_on_conversion(false);
    require(at(f, "fc.weight") == f->held && counts_from(view, 11));
    rt_tensor_release(view);
}

static void assigning_is_not_sticky(void **state)
{
    fixture *f = *state;
    require_ok(load(f));
    rt_tree *second = small_module();
    require_ok(rt_module_load_tree(second, f->source, NULL, NULL, &test_error));
    rt_tensor *weight = rt_tree_tensor(second, "fc.weight");
    require(rt_tensor_dtype(weight) == RT_F32 && counts_from(weight, 11));
    rt_tree_free(second);
}

/* Rank 1's slice has the shape of the whole tensor, but is all padding. */
static void a_rank_gets_its_slice_of_a_tree(void **state)
{
    fixture *f = *state;
    const char text[] = "{\"mesh\": {\"tp\": 2}, \"tensors\": "
                        "[{\"match\": \"steps\", \"split\": [\"tp\"], \"pad_to\": 4}]}";
    rt_layout *layout;
    require_ok(rt_layout_parse(text, strlen(text), &layout, &test_error));
    f->opts.layout = layout;
    f->opts.rank = 1;
    require_ok(load(f));
    require_values(at(f, "steps"), 0, 0);
    require(counts_from(at(f, "fc.weight"), 11));
    rt_layout_free(layout);
}

static void require_finding(const fixture *f, size_t index, rt_finding_kind kind, const char *name)
{
    const rt_finding *finding = rt_report_finding(f->report, index);
    require(finding && finding->kind == kind && strcmp(finding->tensor, name) == 0);
}

static void strictness_decides_about_names(void **state)
{
    fixture *f = *state;
    rt_tensor *absent = give(f->module, "absent", COUNTING(RT_F32, 0, 1));
    rt_tensor *cache = COUNTING(RT_F32, 0, 1);
    require_ok(rt_tree_add_leaf(f->module, "cache", rt_transient_leaf(cache), NULL));
    require_ok(rt_tree_add_leaf(f->module, "setting", plain_leaf, NULL));
    require_ok(rt_tree_add_leaf(f->source, "setting", plain_leaf, NULL));
    require_ok(rt_tree_add_leaf(f->source, "epoch", plain_leaf, NULL));
    add_container(f->source, "relu", RT_TREE_DICT);
    const char *const extra[] = {"cache", "steps.q", "fc.bias", "fc.bias.w"};
    for (size_t i = 0; i < RT_COUNT_OF(extra); i++)
        give(f->source, extra[i], COUNTING(RT_F32, 5, 1));
    require_refusal(f, RT_ERR_ARG,
                    "missing: 'absent'; unexpected: 'cache', 'steps.q', 'fc.bias', 'fc.bias.w' and "
                    "1 more");

    for (int dry = 1; dry >= 0; dry--) {
        f->opts.flags = RT_LOAD_NON_STRICT | (dry ? RT_LOAD_DRY_RUN : 0);
        require_ok(load(f));
        assert_int_equal(rt_report_describe(f->report)->finding_count, 6);
        require_finding(f, 0, RT_FINDING_MISSING, "absent");
        require_finding(f, 1, RT_FINDING_UNEXPECTED, "cache");
        require_finding(f, 5, RT_FINDING_UNEXPECTED, "epoch");
        require(counts_from(f->held, dry ? 1 : 11) && counts_from(absent, 0) &&
                counts_from(cache, 0));
    }
    rt_tensor_release(cache);
}

static void shapes_and_types_are_checked_even_without_strictness(void **state)
{
    fixture *f = *state;
    f->opts.flags |= RT_LOAD_NON_STRICT;
    give(f->module, "scalar", counting_tensor(RT_F32, 0, NULL, NULL, NULL, 0));
    give(f->source, "scalar", COUNTING(RT_F32, 4, 1));
    require_ok(load(f));
    require(rt_tensor_ndim(at(f, "scalar")) == 0 && counts_from(at(f, "scalar"), 4));

    set_element(f->given, 0, -1);
    give(f->module, "row", COUNTING(RT_F32, 0, 2, 3));
    give(f->source, "row", COUNTING(RT_F32, 0, 1, 3));
    require_refusal(f, RT_ERR_ARG,
                    "'row' (the source gives shape [1, 3] and the module has [2, 3])");
    give(f->module, "count", COUNTING(RT_F32, 0, 1));
    require_ok(rt_tree_add_leaf(f->source, "count", plain_leaf, NULL));
    require_refusal(f, RT_ERR_ARG, "'count' is not a tensor");
    give(f->module, "fc.weight", COUNTING(RT_F32, 0, 1));
    require_refusal(f, RT_ERR_ARG, "two tensors of the module are named 'fc.weight'");
}

static void read_only_memory_is_refused_first(void **state)
{
    fixture *f = *state;
    float constant = 0;
    rt_tensor *tensor;
    rt_wrap_opts read_only = {sizeof read_only, RT_WRAP_READ_ONLY};
    require_ok(rt_tensor_wrap(&constant, RT_F32, SHAPE(1), &read_only, &tensor, &test_error));
    give(f->module, "constant", tensor);
    give(f->source, "constant", COUNTING(RT_F32, 5, 1));
    require_refusal(f, RT_ERR_ARG, "'constant' is read-only");
}

static void the_source_may_be_the_modules_own_memory(void **state)
{
    fixture *f = *state;
    rt_tensor *a = give(f->module, "a", COUNTING(RT_F32, 0, 2, 2)), *turned;
    rt_tensor *b = give(f->module, "b", COUNTING(RT_F32, 10, 2, 2));
    require_ok(rt_tensor_view(a, 0, SHAPE(2, 2), DIMS(1, 2), &turned, &test_error));
    give(f->source, "a", rt_tensor_retain(b));
    give(f->source, "b", turned);
    require_ok(load(f));
    require_values(a, 10, 11, 12, 13);
    require_values(b, 0, 2, 1, 3);
}

static void of_overlapping_destinations_the_last_wins(void **state)
{
    fixture *f = *state;
    enum {
        LENGTH = 1 << 20
    };
    rt_run_opts run = {sizeof run, .threads = 4};
    f->opts.run = &run;
    rt_tensor *all = give(f->module, "all", COUNTING(RT_F32, 0, LENGTH)), *tail;
    require_ok(rt_tensor_view(all, LENGTH - 1, SHAPE(1), NULL, &tail, &test_error));
    give(f->module, "tail", tail);
    give(f->source, "all", COUNTING(RT_F32, 1, LENGTH));
    give(f->source, "tail", COUNTING(RT_F32, -1, 1));
    require_ok(load(f));
    require(element_at(all, LENGTH - 2) == LENGTH - 1 && element_at(all, LENGTH - 1) == -1);
}

#define UNDER(test, mode)                                                                          \
    {                                                                                              \
#test " under " #mode, test, set_up, tear_down, &(mode)                                    \
    }
#define UNDER_EACH(test)                                                                           \
    UNDER(test, copy), UNDER(test, atomic), UNDER(test, assign), UNDER(test, swap),                \
        UNDER(test, swap_and_assign)

int main(void)
{
    rt_load_opts copy = RT_LOAD_OPTS_INIT, atomic = copy, assign = copy, swap = copy;
    atomic.flags = RT_LOAD_ATOMIC;
    assign.flags = RT_LOAD_ASSIGN;
    rt_load_opts swap_and_assign = assign;
    swap.policy = swap_and_assign.policy = RT_POLICY_SWAP;
    const struct CMUnitTest tests[] = {
        UNDER_EACH(handles_memory_dtypes_and_attributes),
        UNDER_EACH(the_device_is_the_modules_unless_assigned),
        UNDER_EACH(ties_stay_and_the_last_name_wins),
        UNDER_EACH(meta_is_materialised_only_by_assigning),
        UNDER_EACH(a_meta_source_can_only_be_assigned),
        UNDER_EACH(views_follow_go_stale_or_refuse),
        UNDER_EACH(integers_cannot_be_assigned_to_a_trainable_tensor),
        UNDER_EACH(the_hook_chooses_the_replacement),
        UNDER_EACH(a_rank_gets_its_slice_of_a_tree),
        UNDER_EACH(shapes_and_types_are_checked_even_without_strictness),
        UNDER(the_swap_flag_counts_and_the_overwrite_flag_does_not, copy),
        UNDER(assigning_is_not_sticky, assign),
        UNDER(strictness_decides_about_names, copy),
        UNDER(read_only_memory_is_refused_first, copy),
        UNDER(the_source_may_be_the_modules_own_memory, copy),
        UNDER(of_overlapping_destinations_the_last_wins, copy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
