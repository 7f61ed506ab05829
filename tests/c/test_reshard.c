/* Live resharding among ranks that are threads. Element i of each full tensor holds i + `shift`. */
#include "retensor/retensor.h"
#include "support/faults.h"
#include "support/ranks.h"
#include "support/tensors.h"

#include <stdio.h>
#include <string.h>

enum {
    MOST_RANKS = 5
};

/* One rank's box of the matrix "w". */
typedef struct slice {
    int64_t shape[2], runs[2][2];
    rt_ints dims[2];
    rt_place place;
    rt_tensor *tensor;
    rt_tree *tree;
} slice;

typedef struct member {
    slice source, destination;
    rt_reshard_side from, to;
    rt_reshard_opts opts;
    rt_run_opts run;
    rt_reshard_info info;
    uint64_t allocations;
    rt_status first_status;
    rt_error first_error;
} member;

static member ranks[MOST_RANKS];
static rt_layout *layouts[4];

static int clear_ranks(void **state)
{
    (void)state;
    for (int r = 0; r < MOST_RANKS; r++) {
        member *each = &ranks[r];
        rt_tree_free(each->source.tree);
        rt_tree_free(each->destination.tree);
        *each = (member){.from = RT_RESHARD_SIDE_INIT,
                         .to = RT_RESHARD_SIDE_INIT,
                         .opts = RT_RESHARD_OPTS_INIT,
                         .run = RT_RUN_OPTS_INIT};
        each->opts.run = &each->run;
        each->opts.bucket_size = 256;
    }
    for (size_t i = 0; i < sizeof layouts / sizeof *layouts; i++) {
        rt_layout_free(layouts[i]);
        layouts[i] = NULL;
    }
    return 0;
}

static const rt_layout *new_layout(int size, const char *rule)
{
    char text[256];
    snprintf(text, sizeof text, "{\"mesh\": {\"x\": %d}, \"tensors\": [{\"match\": \"w\", %s}]}",
             size, rule);
    rt_layout **slot = layouts;
    while (*slot)
        slot++;
    require_ok(rt_layout_parse(text, strlen(text), slot, &test_error));
    return *slot;
}

static double value_of(const slice *part, int64_t i, double shift)
{
    int64_t row = part->runs[0][0] + i / part->runs[1][1];
    return (double)(row * part->shape[1] + part->runs[1][0] + i % part->runs[1][1]) + shift;
}

static void fill(const slice *part, double shift)
{
    for (int64_t i = 0; part->tensor && i < rt_tensor_element_count(part->tensor); i++)
        set_element(part->tensor, i, value_of(part, i, shift));
}

/* How many elements are not those of `shift`. */
static int64_t count_others(const slice *part, double shift)
{
    int64_t others = 0;
    for (int64_t i = 0; part->tensor && i < rt_tensor_element_count(part->tensor); i++)
        others += element_at(part->tensor, i) != value_of(part, i, shift);
    return others;
}

/* Part `index` of `parts` along `dim`, as a layout would cut it. */
typedef struct cut {
    int dim, parts, index;
    rt_dtype dtype;
    bool by_columns; /* In memory. */
    rt_device *device;
} cut;

static void give(slice *part, rt_reshard_side *side, int64_t rows, int64_t columns, cut how)
{
    *part = (slice){{rows, columns}, {{0, rows}, {0, columns}}};
    int64_t size = part->shape[how.dim], step = (size + how.parts - 1) / how.parts;
    int64_t start = step * how.index < size ? step * how.index : size;
    part->runs[how.dim][0] = start;
    part->runs[how.dim][1] = size - start < step ? size - start : step;
    int64_t extent[] = {part->runs[0][1], part->runs[1][1]};
    part->tensor = counting_tensor(how.dtype, 2, extent, how.by_columns ? DIMS(1, extent[0]) : NULL,
                                   how.device, 0);
    require_ok(rt_tree_new(RT_TREE_DICT, NULL, &part->tree, &test_error));
    require_ok(rt_tree_add_leaf(part->tree, "w", rt_tensor_leaf(part->tensor), &test_error));
    rt_tensor_release(part->tensor);
    for (int d = 0; d < 2; d++)
        part->dims[d] = (rt_ints){part->runs[d], 2};
    part->place = (rt_place){"w", {part->shape, 2}, part->dims};
    side->tensors = part->tree;
    side->places = &part->place;
    side->place_count = !side->layout;
}

/* From rows in f64 under a layout, to columns in f32 with places. */
static void rows_to_columns(int count)
{
    const rt_layout *by_rows = new_layout(count, "\"split\": [\"x\"]");
    for (int r = 0; r < count; r++) {
        ranks[r].from.layout = by_rows;
        give(&ranks[r].source, &ranks[r].from, 23, 31, (cut){0, count, r, RT_F64});
        give(&ranks[r].destination, &ranks[r].to, 23, 31, (cut){1, count, r, RT_F32});
        fill(&ranks[r].source, 0);
        fill(&ranks[r].destination, -1000);
    }
}

static rt_status with_plan(rt_transport *transport,
                           rt_status (*use)(member *self, rt_reshard *plan, rt_error *err),
                           rt_error *err)
{
    member *self = &ranks[rt_transport_rank(transport)];
    rt_reshard *plan;
    rt_status status = rt_reshard_new(transport, &self->from, &self->to, &self->opts, &plan, err);
    if (status == RT_OK) {
        self->info = *rt_reshard_describe(plan);
        status = use(self, plan, err);
    }
    rt_reshard_free(plan);
    return status;
}

static rt_status run_plan(member *self, rt_reshard *plan, rt_error *err)
{
    (void)self;
    return rt_reshard_run(plan, err);
}

static rt_status once(rt_transport *transport, void *context, rt_error *err)
{
    (void)context;
    return with_plan(transport, run_plan, err);
}

/* A run ends only once all ranks have begun it, so the first and the last fence in the second. */
static rt_status run_thrice(member *self, rt_reshard *plan, rt_error *err)
{
    self->first_status = rt_reshard_run(plan, &self->first_error);
    fill(&self->source, 7);
    uint64_t before = allocation_count();
    rt_status status = rt_reshard_run(plan, err);
    self->allocations = allocation_count() - before;
    return status == RT_OK ? rt_reshard_run(plan, err) : status;
}

static rt_status thrice(rt_transport *transport, void *context, rt_error *err)
{
    (void)context;
    return with_plan(transport, run_thrice, err);
}

static uint64_t shared_elements(const slice *a, const slice *b)
{
    int64_t count = a->tensor && b->tensor;
    for (int d = 0; d < 2; d++) {
        int64_t along = 0;
        for (int64_t i = a->runs[d][0]; i < a->runs[d][0] + a->runs[d][1]; i++)
            along += i >= b->runs[d][0] && i < b->runs[d][0] + b->runs[d][1];
        count *= along;
    }
    return (uint64_t)count;
}

static void give_at_random(uint64_t *seed, int world_size, bool is_source, const int64_t *shape,
                           rt_device *device)
{
    cut how = {(int)random_below(seed, 2), 1 + (int)random_below(seed, (uint64_t)world_size)};
    how.dtype = random_below(seed, 2) ? RT_F32 : RT_F64;
    int first = (int)random_below(seed, (uint64_t)world_size);
    for (; how.index < how.parts; how.index++) {
        member *each = &ranks[(first + how.index) % world_size];
        how.by_columns = random_below(seed, 2);
        how.device = random_below(seed, 4) ? NULL : device;
        give(is_source ? &each->source : &each->destination, is_source ? &each->from : &each->to,
             shape[0], shape[1], how);
    }
}

static void any_groups_get_their_slices_and_only_those_are_sent(void **state)
{
    sealed_device device;
    sealed_open(&device);
    uint64_t seed = 8;
    for (int trial = 0; trial < 150; trial++) {
        int world_size = 1 + (int)random_below(&seed, MOST_RANKS);
        int64_t shape[] = {1 + (int64_t)random_below(&seed, 24),
                           1 + (int64_t)random_below(&seed, 24)};
        give_at_random(&seed, world_size, true, shape, device.handle);
        give_at_random(&seed, world_size, false, shape, device.handle);
        require_ok(run_ranks_as_one(world_size, thrice, NULL));

        for (int r = 0; r < world_size; r++) {
            const member *each = &ranks[r];
            uint64_t sent = 0;
            for (int peer = 0; peer < world_size; peer++) {
                const slice *theirs = &ranks[peer].destination;
                uint64_t count = peer == r ? 0 : shared_elements(&each->source, theirs);
                bool is_wide = count && rt_tensor_dtype(each->source.tensor) == RT_F64 &&
                               rt_tensor_dtype(theirs->tensor) == RT_F64;
                sent += count * (is_wide ? 8 : 4);
            }
            require(each->first_status == RT_OK && !count_others(&each->destination, 7));
            require(each->info.bytes_sent == sent && !each->allocations);
            require(each->info.buffer_size <= 2 * (256 + 80 * (uint64_t)world_size));
        }
        clear_ranks(state);
    }
    sealed_close(&device);
}

static void replicas_share_the_sending_of_one_large_tensor(void **state)
{
    (void)state;
    for (int r = 0; r < 4; r++) {
        give(&ranks[r].source, &ranks[r].from, 512, 512, (cut){0, 1, 0, RT_F32});
        ranks[r].opts.bucket_size = 0;
    }
    ranks[4].opts.bucket_size = 0;
    for (int r = 3; r < 5; r++) {
        give(&ranks[r].destination, &ranks[r].to, 512, 512, (cut){0, 1, 0, RT_F32});
        fill(&ranks[r].destination, -1);
    }
    const rank_outcome *outcomes = run_ranks(5, once, NULL);
    for (int r = 0; r < 5; r++) {
        uint64_t share = r < 4 ? 512 * 512 : 0;
        require(outcomes[r].status == RT_OK && !count_others(&ranks[r].destination, 0));
        require(ranks[r].info.bytes_sent == share);
        require(outcomes[r].bytes_sent >= share && outcomes[r].bytes_sent < share + 4096);
        require(ranks[r].info.bytes_received == (r == 4 ? 4 * 512 * 512 : 0));
    }
}

static void an_overflow_stops_all_and_leaves_old_or_new_values(void **state)
{
    (void)state;
    rows_to_columns(3);
    rt_tree_free(ranks[1].source.tree);
    give(&ranks[1].source, &ranks[1].from, 23, 31, (cut){0, 3, 1, RT_F64, .by_columns = true});
    fill(&ranks[1].source, 0);
    set_element(ranks[1].source.tensor, 5 * 31 + 29, 1e300);
    require_error(run_ranks_as_one(3, once, NULL), RT_ERR_OVERFLOW,
                  "tensor 'w': at index [13, 29], the value 1e+300 overflows F32");
    require(strstr(test_error.message, "rank 1: "));
    const slice *part = &ranks[2].destination;
    int64_t old = count_others(part, 0), fresh = count_others(part, -1000);
    require(old && fresh && old + fresh == rt_tensor_element_count(part->tensor));

    require_ok(run_ranks_as_one(3, thrice, NULL));
    require(ranks[0].first_status == RT_ERR_OVERFLOW && !count_others(part, 7));
}

static bool stop_halfway(void *context, uint64_t done, uint64_t total)
{
    uint64_t *last = context;
    *last = done >= *last ? done : UINT64_MAX;
    return done < total / 2;
}

static void one_rank_can_cancel(void **state)
{
    (void)state;
    rows_to_columns(3);
    uint64_t last = 0;
    ranks[2].run.progress = stop_halfway;
    ranks[2].run.progress_context = &last;
    require_error(run_ranks_as_one(3, once, NULL), RT_ERR_CANCELLED, "rank 2: interrupted");
    require(last > 0 && last != UINT64_MAX);
}

static void a_failing_device_stops_all(void **state)
{
    sealed_device device;
    sealed_open(&device);
    rows_to_columns(2);
    rt_tree_free(ranks[1].destination.tree);
    give(&ranks[1].destination, &ranks[1].to, 23, 31, (cut){1, 2, 1, RT_F32, false, device.handle});
    device.broken = true;
    require_error(run_ranks_as_one(2, once, NULL), RT_ERR_IO, "rank 1: ");
    clear_ranks(state);
    sealed_close(&device);
}

static void a_death_at_any_moment_is_an_error(void **state)
{
    (void)state;
    rows_to_columns(3);
    uint64_t exchanges = run_ranks(3, once, NULL)[1].exchanges;
    for (uint64_t index = 0; index < exchanges; index++) {
        fill(&ranks[0].destination, -1000);
        const rank_outcome *outcomes = run_ranks_and_kill(3, once, NULL, 1, index);
        require(outcomes[1].status != RT_OK);
        require(outcomes[0].status == RT_OK ? !count_others(&ranks[0].destination, 0)
                                            : strstr(outcomes[0].error.message, "lost") != NULL);
    }
}

static void each_allocation_may_fail(void **state)
{
    rows_to_columns(2);
    ranks[0].opts.bucket_size = ranks[1].opts.bucket_size = 512;
    for_each_failed_allocation (run_ranks_as_one(2, once, NULL))
        require(!count_others(&ranks[0].destination, -1000));
    require(!count_others(&ranks[0].destination, 0));

    clear_ranks(state);
    const rt_layout *padded = new_layout(2, "\"split\": [\"x\"], \"pad_to\": 4");
    for (int r = 0; r < 2; r++) {
        give(&ranks[r].source, &ranks[r].from, 5, 4, (cut){1, 2, r, RT_F32});
        ranks[r].to.layout = padded;
        ranks[r].opts.dtype = RT_BF16;
    }
    for_each_failed_allocation (run_ranks_as_one(2, once, NULL))
        continue;
    require(ranks[0].info.bytes_sent == 4 && ranks[1].info.bytes_sent == 16);
}

static rt_status move_and_run(member *self, rt_reshard *plan, rt_error *err)
{
    rt_module_opts opts = {sizeof opts, .dtype = RT_F32};
    rt_status status = self == &ranks[1] ? rt_module_convert(self->source.tree, &opts, err) : RT_OK;
    return status == RT_OK ? rt_reshard_run(plan, err) : status;
}

static rt_status after_a_move(rt_transport *transport, void *context, rt_error *err)
{
    (void)context;
    return with_plan(transport, move_and_run, err);
}

static void a_moved_tensor_is_refused_before_any_write(void **state)
{
    (void)state;
    rows_to_columns(2);
    require_error(run_ranks_as_one(2, after_a_move, NULL), RT_ERR_ARG, "has moved");
    require(!count_others(&ranks[0].destination, -1000));
}

static void require_refusal(void **state, const char *words)
{
    require_error(run_ranks_as_one(3, once, NULL), RT_ERR_ARG, words);
    clear_ranks(state);
    rows_to_columns(3);
}

static void wrong_arguments_of_one_rank_stop_all(void **state)
{
    rows_to_columns(3);
    member *odd = &ranks[1];
    odd->destination.runs[1][0] = 30;
    require_refusal(state, "11 indices from 30 on lie outside the 31 of dimension 1");
    odd->destination.dims[0].count = 1;
    require_refusal(state, "the runs of dimension 0 are not pairs");
    odd->destination.place.shape.count = 1;
    require_refusal(state, "has 2 dimensions, but its place has 1");
    odd->destination.place.name = "v";
    require_refusal(state, "'v' has a place, but is no tensor");
    odd->destination.place.runs = NULL;
    require_refusal(state, "place 0 lacks");
    odd->destination.runs[1][1] = 10;
    require_refusal(state, "holds shape [23, 11], but its part of [23, 31] has shape [23, 10]");
    odd->destination.shape[1] = 32;
    require_refusal(state, "full shape [23, 31], but [23, 32] in the destination on rank 1");
    odd->from.place_count = 1;
    require_refusal(state, "rank 1: the source: give a layout or places, not both");
    odd->from.ranks = RT_INTS(0, 1, 1);
    require_refusal(state, "rank 1 is listed twice");
    odd->from.ranks = RT_INTS(0, 1, 3);
    require_refusal(state, "there is no rank 3 among 3");
    odd->from.ranks = RT_INTS(0, 1);
    require_refusal(state, "the layout has 3 ranks, but 2 are listed");
    odd->from.layout = new_layout(4, "\"split\": []");
    require_refusal(state, "the layout has 4 ranks, but there are only 3");
    odd->to.ranks = RT_INTS(0);
    require_refusal(state, "a list of ranks needs a layout");
    odd->opts.reserved = 1;
    require_refusal(state, "newer retensor");
    odd->opts.bucket_size = 255;
    require_refusal(state, "at least 256 bytes");
    odd->opts.device = rt_device_meta();
    require_refusal(state, "meta");
    odd->to = (rt_reshard_side){sizeof odd->to, .tensors = odd->source.tree};
    require_refusal(state, "overlap, and one is read while one is written");
}

static void a_process_on_its_own_needs_no_transport(void **state)
{
    (void)state;
    rows_to_columns(1);
    require_ok(once(NULL, NULL, &test_error));
    require(!count_others(&ranks[0].destination, 0) && !ranks[0].info.buffer_size);
}

int main(void)
{
#define TEST(name) cmocka_unit_test_setup_teardown(name, clear_ranks, clear_ranks)
    const struct CMUnitTest tests[] = {
        TEST(any_groups_get_their_slices_and_only_those_are_sent),
        TEST(replicas_share_the_sending_of_one_large_tensor),
        TEST(an_overflow_stops_all_and_leaves_old_or_new_values),
        TEST(one_rank_can_cancel),
        TEST(a_failing_device_stops_all),
        TEST(a_death_at_any_moment_is_an_error),
        TEST(each_allocation_may_fail),
        TEST(a_moved_tensor_is_refused_before_any_write),
        TEST(wrong_arguments_of_one_rank_stop_all),
        TEST(a_process_on_its_own_needs_no_transport),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
