#include "cluster/collective.h"
#include "support/faults.h"
#include "support/ranks.h"

#include <errno.h>
#include <string.h>

static const int world_sizes[] = {1, 2, 3, 4, 5, 7, 8, 13, 33};

static rt_status expect(bool holds, rt_error *err)
{
    return holds ? RT_OK : rt_fail(err, RT_ERR_CORRUPT, "the wrong bytes arrived");
}

static rt_status gather_squares(rt_transport *transport, void *context, rt_error *err)
{
    (void)context;
    int rank = rt_transport_rank(transport), square = rank * rank, all[MAX_TEST_RANKS];
    RT_TRY(rt_all_gather(transport, &square, sizeof square, all, err));
    for (int i = 0; i < rt_transport_world_size(transport); i++)
        RT_TRY(expect(all[i] == i * i, err));
    return RT_OK;
}

/* Rank r gives r % 3 bytes, each of value r. */
static rt_status gather_uneven(rt_transport *transport, void *context, rt_error *err)
{
    (void)context;
    int rank = rt_transport_rank(transport);
    unsigned char mine[2] = {(unsigned char)rank, (unsigned char)rank};
    rt_gathered all;
    RT_TRY(rt_all_gather_sized(transport, mine, (size_t)rank % 3, &all, err));
    bool right = all.starts[0] == 0;
    for (int i = 0; i < rt_transport_world_size(transport); i++) {
        right &= all.starts[i + 1] - all.starts[i] == (size_t)i % 3;
        for (uint64_t at = all.starts[i]; at < all.starts[i + 1]; at++)
            right &= all.bytes[at] == i;
    }
    rt_gathered_free(&all);
    return expect(right, err);
}

static rt_status broadcast_from_each(rt_transport *transport, void *context, rt_error *err)
{
    (void)context;
    for (int root = 0; root < rt_transport_world_size(transport); root++) {
        int word = rt_transport_rank(transport);
        RT_TRY(rt_broadcast(transport, root, &word, sizeof word, err));
        RT_TRY(expect(word == root, err));
    }
    return RT_OK;
}

static void test_every_rank_gets_every_part(void **state)
{
    (void)state;
    const rank_fn jobs[] = {gather_squares, gather_uneven, broadcast_from_each};
    for (size_t job = 0; job < RT_COUNT_OF(jobs); job++) {
        require_ok(jobs[job](NULL, NULL, &test_error));
        for (size_t i = 0; i < RT_COUNT_OF(world_sizes); i++)
            require_ok(run_ranks_as_one(world_sizes[i], jobs[job], NULL));
    }
}

/* The context has a bit for each rank that fails. */
static rt_status fail_some(rt_transport *transport, void *context, rt_error *err)
{
    int rank = rt_transport_rank(transport);
    bool fails = *(const uint64_t *)context >> rank & 1;
    return rt_agree(transport, fails ? rt_fail_os(err, ENOSPC, "disk %d", rank) : RT_OK, err);
}

static void test_all_hear_of_the_first_failure(void **state)
{
    (void)state;
    require_ok(run_ranks_as_one(5, fail_some, &(uint64_t){0}));
    require_error(run_ranks_as_one(5, fail_some, &(uint64_t){1 << 4 | 1 << 2}), RT_ERR_IO,
                  "rank 2: disk 2: No space");
    assert_int_equal(test_error.os_error, ENOSPC);
    require_error(run_ranks_as_one(13, fail_some, &(uint64_t){1 << 12}), RT_ERR_IO, "rank 12: ");
    require_error(run_ranks_as_one(3, fail_some, &(uint64_t){7}), RT_ERR_IO, "disk 0");
    assert_null(strstr(test_error.message, "rank"));
}

static void test_rounds_grow_with_the_logarithm(void **state)
{
    (void)state;
    assert_int_equal(run_ranks(64, fail_some, &(uint64_t){0})[17].exchanges, 6);
    const rank_outcome *outcomes = run_ranks(64, gather_squares, NULL);
    assert_int_equal(outcomes[17].exchanges, 6);
    assert_int_equal(outcomes[17].bytes_sent, 63 * sizeof(int));
}

static rt_status dissent(rt_transport *transport, void *context, rt_error *err)
{
    bool odd_one = rt_transport_rank(transport) == *(const int *)context;
    const rt_term terms[] = {{"the dtype", 7}, {"the layout", odd_one}, {"the rest", odd_one}};
    return rt_agree_on(transport, terms, RT_COUNT_OF(terms), err);
}

static void test_a_rank_that_disagrees_is_named(void **state)
{
    (void)state;
    require_ok(run_ranks_as_one(4, dissent, &(int){-1}));
    require_error(run_ranks_as_one(4, dissent, &(int){3}), RT_ERR_ARG,
                  "rank 3: it disagrees with rank 0 about the layout");
}

static void test_one_rank_without_memory_stops_all(void **state)
{
    (void)state;
    for_each_failed_allocation (run_ranks_as_one(3, gather_uneven, NULL))
        require(strstr(test_error.message, "rank "));
}

static rt_status carry_on_regardless(rt_transport *transport, void *context, rt_error *err)
{
    (void)gather_squares(transport, context, err);
    return gather_squares(transport, context, err);
}

static void test_a_transport_that_failed_is_not_used_again(void **state)
{
    (void)state;
    const rank_outcome *outcomes = run_ranks_and_kill(3, carry_on_regardless, NULL, 1, 0);
    assert_int_equal(outcomes[1].exchanges, 1);
    assert_string_equal(outcomes[1].error.message, "rank 1 lost contact with the others: killed");
    assert_int_equal(outcomes[0].status, RT_ERR_IO);
}

static rt_status say_nothing(void *context, const rt_message *sends, size_t send_count,
                             const rt_message *receives, size_t receive_count, rt_error *err)
{
    (void)context, (void)sends, (void)send_count, (void)receives, (void)receive_count, (void)err;
    return RT_ERR_IO;
}

static void count_call(void *context)
{
    ++*(int *)context;
}

static void test_the_table_is_checked(void **state)
{
    (void)state;
    int destroyed = 0;
    rt_transport *transport;
    rt_transport_ops ops = RT_TRANSPORT_OPS_INIT;
    ops.destroy = count_call;
    require_error(rt_transport_new(&ops, &destroyed, 0, 2, &transport, &test_error), RT_ERR_ARG,
                  "needs an exchange function");
    ops.exchange = say_nothing;
    require_error(rt_transport_new(&ops, &destroyed, 2, 2, &transport, &test_error), RT_ERR_ARG,
                  "no rank 2 among 2");
    for_each_failed_allocation (rt_transport_new(&ops, &destroyed, 1, 2, &transport, &test_error))
        require(!transport && !destroyed);
    require_error(rt_agree(transport, RT_OK, &test_error), RT_ERR_IO, "the callback failed");
    rt_transport_free(transport);
    assert_int_equal(destroyed, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_rank_gets_every_part),
        cmocka_unit_test(test_all_hear_of_the_first_failure),
        cmocka_unit_test(test_rounds_grow_with_the_logarithm),
        cmocka_unit_test(test_a_rank_that_disagrees_is_named),
        cmocka_unit_test(test_one_rank_without_memory_stops_all),
        cmocka_unit_test(test_a_transport_that_failed_is_not_used_again),
        cmocka_unit_test(test_the_table_is_checked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
