/* Tensors and parameters on the host. */
#include "support/faults.h"
#include "support/tensors.h"
#include "tensor/tensor.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void count_call(void *context)
{
    ++*(int *)context;
}

static rt_tensor *view_of(rt_tensor *base, int64_t offset, int ndim, const int64_t *shape,
                          const int64_t *strides)
{
    rt_tensor *view;
    require_ok(rt_tensor_view(base, offset, ndim, shape, strides, &view, &test_error));
    return view;
}

static void wrapped_memory_is_released_once_after_its_last_user(void **state)
{
    (void)state;
    float values[] = {0, 1, 2, 3, 4, 5};
    int releases = 0;
    rt_wrap_opts opts = {sizeof opts, 0, DIMS(-3, 1), NULL, count_call, &releases};
    rt_tensor *tensor, *alias;
    for_each_failed_allocation (
        rt_tensor_wrap(values + 3, RT_F32, SHAPE(2, 3), &opts, &tensor, &test_error))
        require(!tensor && releases == 0);
    require_values(tensor, 3, 4, 5, 0, 1, 2);
    require(rt_tensor_data(tensor) == values + 3);

    rt_tensor *first_row = view_of(tensor, -3, SHAPE(3), NULL);
    require_ok(rt_tensor_detach(first_row, &alias, &test_error));
    rt_tensor_release(tensor);
    rt_tensor_release(first_row);
    require_values(alias, 0, 1, 2);
    require(releases == 0);
    rt_tensor_release(alias);
    require(releases == 1);
}

static void bad_descriptions_are_refused(void **state)
{
    (void)state;
    rt_tensor *out;
    rt_error *err = &test_error;
    int64_t many[RT_MAX_DIMS + 1] = {0};
    require_error(rt_tensor_empty(RT_DTYPE_NONE, SHAPE(1), NULL, &out, err), RT_ERR_ARG, "dtype");
    require_error(rt_tensor_empty(RT_F32, SHAPE(2, -1), NULL, &out, err), RT_ERR_ARG, "negative");
    require(test_error.status == RT_ERR_ARG);
    require_error(rt_tensor_empty(RT_F32, 1, NULL, NULL, &out, err), RT_ERR_ARG, "no shape");
    require_error(rt_tensor_empty(RT_F32, SHAPE(INT64_MAX), NULL, &out, err), RT_ERR_ARG, "large");
    require_error(rt_tensor_empty(RT_F32, RT_MAX_DIMS + 1, many, NULL, &out, err), RT_ERR_LIMIT,
                  "17 dimensions");
    require_error(rt_tensor_wrap(NULL, RT_F32, SHAPE(1), NULL, &out, err), RT_ERR_ARG, "address 0");
    rt_wrap_opts opts = {sizeof opts, .strides = DIMS(INT64_MIN)};
    require_error(rt_tensor_wrap(many, RT_F32, SHAPE(2), &opts, &out, err), RT_ERR_ARG, "strides");
    require_error(rt_tensor_detach(NULL, &out, err), RT_ERR_ARG, "`source` is NULL");
    require(!out);
    require_error(rt_tensor_zeros(RT_F32, SHAPE(1), NULL, NULL, err), RT_ERR_ARG, "`out` is NULL");
    require_error(rt_tensor_wrap(many, RT_F32, SHAPE(1), NULL, NULL, err), RT_ERR_ARG, "`out`");

    require_ok(rt_tensor_wrap(NULL, RT_F32, SHAPE(0), &opts, &out, err));
    require(rt_tensor_element_count(out) == 0);
    rt_tensor_release(out);
}

static void views_stay_within_their_memory(void **state)
{
    (void)state;
    rt_tensor *base = counting_tensor(RT_F32, SHAPE(6), NULL, NULL, 0), *out, *packed;
    rt_error *err = &test_error;
    require_error(rt_tensor_view(base, 1, SHAPE(6), NULL, &out, err), RT_ERR_ARG, "leaves");
    require_error(rt_tensor_view(base, -1, SHAPE(1), NULL, &out, err), RT_ERR_ARG, "leaves");
    require_error(rt_tensor_view(base, 1, SHAPE(3), DIMS(-1), &out, err), RT_ERR_ARG, "leaves");
    require_error(rt_tensor_view(base, INT64_MAX, SHAPE(0), NULL, &out, err), RT_ERR_ARG, "leaves");
    rt_tensor_release(view_of(base, 6, SHAPE(0), NULL));
    rt_tensor_release(base);

    require_ok(rt_tensor_zeros(RT_F4, SHAPE(6), NULL, &packed, err));
    require_error(rt_tensor_view(packed, 1, SHAPE(2), NULL, &out, err), RT_ERR_ARG,
                  "inside a byte");
    rt_tensor_release(packed);
}

static void a_tensor_knows_its_views_from_its_aliases(void **state)
{
    (void)state;
    rt_tensor *base = counting_tensor(RT_F32, SHAPE(4), NULL, NULL, 0), *alias;
    require_ok(rt_tensor_detach(base, &alias, &test_error));
    require(!rt_tensor_has_views(base));
    rt_tensor *view = view_of(base, 1, SHAPE(3), NULL), *inner = view_of(view, 1, SHAPE(2), NULL);
    require(rt_tensor_has_views(base) && !rt_tensor_has_views(view) && !rt_tensor_has_views(alias));
    rt_tensor_release(view);
    require(rt_tensor_has_views(base));
    rt_tensor_rebind(inner, inner);
    require(!rt_tensor_has_views(base));
    require_values(inner, 2, 3);

    /* The sanitizer would report a leak if this made a cycle. */
    view = view_of(base, 0, SHAPE(4), NULL);
    require_ok(rt_tensor_set_grad(base, view, &test_error));
    RELEASE(base, alias, view, inner);
}

static void rebinding_and_exchanging_allocate_nothing(void **state)
{
    (void)state;
    rt_tensor *a = counting_tensor(RT_F32, SHAPE(2), NULL, NULL, 0);
    rt_tensor *b = counting_tensor(RT_I64, SHAPE(1, 2, 3), NULL, NULL, 10);
    require_ok(rt_tensor_set_name(a, "a", &test_error));
    uint64_t before = allocation_count();
    rt_tensor_exchange(a, b);
    require(!rt_tensor_name(a) && rt_tensor_ndim(a) == 3 && counts_from(a, 10));
    require_values(b, 0, 1);
    rt_tensor_rebind(b, a);
    require(strcmp(rt_tensor_name(b), "a") == 0 && rt_tensor_data(b) == rt_tensor_data(a));
    require(allocation_count() == before);
    rt_tensor_release(a);
    require(rt_tensor_dtype(b) == RT_I64 && counts_from(b, 10));
    rt_tensor_release(b);
}

static void attributes_are_checked(void **state)
{
    (void)state;
    rt_error *err = &test_error;
    rt_tensor *weight = counting_tensor(RT_F32, SHAPE(2), NULL, NULL, 0);
    rt_tensor *grad = counting_tensor(RT_F32, SHAPE(2), NULL, NULL, 5);
    rt_tensor *integers = counting_tensor(RT_I32, SHAPE(2), NULL, NULL, 0);
    for_each_failed_allocation (rt_tensor_set_name(weight, "fc.weight", err))
        require(!rt_tensor_name(weight));
    require_ok(rt_tensor_set_name(weight, rt_tensor_name(weight) + 3, err));
    require_error(rt_tensor_set_grad(weight, integers, err), RT_ERR_ARG,
                  "tensor 'weight': F32 [2] on cpu cannot have a gradient of I32 [2] on cpu");
    require_error(rt_tensor_set_requires_grad(integers, true, err), RT_ERR_ARG, "I32 cannot");
    require_ok(rt_tensor_set_requires_grad(weight, true, err));
    require_ok(rt_tensor_set_grad(weight, grad, err));
    require_error(rt_tensor_set_grad(grad, weight, err), RT_ERR_ARG, "its own gradient");
    rt_tensor_set_layerwise_parallel(weight, true);
    rt_tensor_set_user_data(weight, err);
    RELEASE(grad, integers);

    require(rt_tensor_requires_grad(weight) && rt_tensor_layerwise_parallel(weight));
    require(rt_tensor_user_data(weight) == err && counts_from(rt_tensor_grad(weight), 5));
    rt_tensor_release(weight);
}

/* The expected strides are PyTorch's. */
static void clones_keep_the_order_of_dimensions(void **state)
{
    (void)state;
    static const struct {
        int ndim;
        int64_t shape[4], strides[4], packed[4];
    } cases[] = {
        {2, {3, 2}, {1, 3}, {1, 3}}, {4, {2, 3, 4, 5}, {60, 1, 15, 3}, {60, 1, 15, 3}},
        {2, {4, 3}, {6, 2}, {3, 1}}, {2, {3, 4}, {2, 6}, {1, 3}},
        {2, {2, 3}, {0, 1}, {3, 1}},
    };
    rt_tensor *base = counting_tensor(RT_F32, SHAPE(120), NULL, NULL, 0), *clone;
    for (size_t i = 0; i < RT_COUNT_OF(cases); i++) {
        rt_tensor *view = view_of(base, 0, cases[i].ndim, cases[i].shape, cases[i].strides);
        require_ok(rt_tensor_clone(view, RT_F64, NULL, NULL, &clone, &test_error));
        require(rt_dims_equal(cases[i].ndim, rt_tensor_strides(clone), cases[i].packed));
        for (int64_t at = 0; at < rt_tensor_element_count(view); at++)
            require(element_at(clone, at) == element_at(view, at));
        RELEASE(view, clone);
    }
    rt_tensor_release(base);
}

static void overlapping_copies_read_before_they_write(void **state)
{
    (void)state;
    rt_tensor *square = counting_tensor(RT_F32, SHAPE(3, 3), NULL, NULL, 0);
    rt_tensor *transposed = view_of(square, 0, SHAPE(3, 3), DIMS(1, 3));
    for_each_failed_allocation (rt_tensor_copy(transposed, square, NULL, &test_error))
        require(counts_from(square, 0));
    require_values(square, 0, 3, 6, 1, 4, 7, 2, 5, 8);
    RELEASE(square, transposed);
}

static void impossible_copies_are_refused(void **state)
{
    (void)state;
    rt_error *err = &test_error;
    float constant[] = {1e30f, 2};
    rt_tensor *source, *half, *three = counting_tensor(RT_F32, SHAPE(3), NULL, NULL, 0);
    rt_tensor *repeated = view_of(three, 0, SHAPE(2), DIMS(0));
    rt_wrap_opts opts = {sizeof opts, RT_WRAP_READ_ONLY};
    require_ok(rt_tensor_wrap(constant, RT_F32, SHAPE(2), &opts, &source, err));
    require_error(rt_tensor_copy(source, three, NULL, err), RT_ERR_ARG, "shape [2] to shape [3]");
    require_error(rt_tensor_copy(source, repeated, NULL, err), RT_ERR_ARG, "may share memory");
    require_error(rt_tensor_copy(repeated, source, NULL, err), RT_ERR_ARG, "read-only");
    require_error(rt_tensor_clone(source, RT_F16, NULL, NULL, &half, err), RT_ERR_OVERFLOW, "F16");
    require(!half && counts_from(three, 0) && rt_tensor_is_read_only(source));

    rt_run_opts run = {sizeof run, RT_RUN_ALLOW_OVERFLOW};
    require_ok(rt_tensor_clone(source, RT_F16, NULL, &run, &half, err));
    require(memcmp(rt_tensor_data(half), (uint16_t[]){0x7C00, 0x4000}, 4) == 0);
    RELEASE(source, half, three, repeated);
}

static rt_tensor *random_view(rt_tensor *base, uint64_t *seed)
{
    int64_t shape[2], strides[2];
    for (int d = 0; d < 2; d++) {
        shape[d] = (int64_t)random_below(seed, 5);
        strides[d] = (int64_t)random_below(seed, 15) - 7;
    }
    return view_of(base, 42 + (int64_t)random_below(seed, 12), 2, shape, strides);
}

/* Each element of the base holds its own index, so equal values mean the same place. */
static int64_t count_shared(const rt_tensor *a, const rt_tensor *b)
{
    int64_t shared = 0;
    for (int64_t i = 0; i < rt_tensor_element_count(a); i++) {
        for (int64_t j = 0; j < rt_tensor_element_count(b); j++)
            shared += element_at(a, i) == element_at(b, j);
    }
    return shared;
}

static void no_overlap_is_missed(void **state)
{
    (void)state;
    uint64_t seed = 1;
    rt_tensor *base = counting_tensor(RT_I32, SHAPE(96), NULL, NULL, 0);
    for (int round = 0; round < 20000; round++) {
        rt_tensor *a = random_view(base, &seed), *b = random_view(base, &seed);
        require(rt_tensors_overlap(a, b) || !count_shared(a, b));
        if (rt_tensor_check_writable(a, "a", NULL) == RT_OK)
            require(count_shared(a, a) == rt_tensor_element_count(a));
        RELEASE(a, b);
    }
    rt_tensor *left = view_of(base, 0, SHAPE(8, 5), DIMS(12, 1));
    rt_tensor *right = view_of(base, 5, SHAPE(7, 8), DIMS(1, 12));
    require(!rt_tensors_overlap(left, right));
    RELEASE(base, left, right);
}

static void large_buffers_ask_for_huge_pages(void **state)
{
    (void)state;
    if (access("/sys/kernel/mm/transparent_hugepage", F_OK) != 0)
        skip();
    rt_tensor *tensor;
    require_ok(rt_tensor_empty(RT_F32, SHAPE(1 << 22), NULL, &tensor, &test_error));
    uintptr_t address = (uintptr_t)rt_tensor_data(tensor);
    FILE *maps = fopen("/proc/self/smaps", "r");
    require(maps);
    char line[512], *rest;
    bool is_ours = false, asked = false;
    while (fgets(line, sizeof line, maps)) {
        uintptr_t first = strtoull(line, &rest, 16);
        if (*rest == '-')
            is_ours = first <= address && address < strtoull(rest + 1, NULL, 16);
        asked |= is_ours && strstr(line, "VmFlags:") && strstr(line, " hg");
    }
    fclose(maps);
    require(asked);
    rt_tensor_release(tensor);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(wrapped_memory_is_released_once_after_its_last_user),
        cmocka_unit_test(bad_descriptions_are_refused),
        cmocka_unit_test(views_stay_within_their_memory),
        cmocka_unit_test(a_tensor_knows_its_views_from_its_aliases),
        cmocka_unit_test(rebinding_and_exchanging_allocate_nothing),
        cmocka_unit_test(attributes_are_checked),
        cmocka_unit_test(clones_keep_the_order_of_dimensions),
        cmocka_unit_test(overlapping_copies_read_before_they_write),
        cmocka_unit_test(impossible_copies_are_refused),
        cmocka_unit_test(no_overlap_is_missed),
        cmocka_unit_test(large_buffers_ask_for_huge_pages),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
