#include "support/ranks.h"

#include "base/error.h"
#include "support/faults.h"

#include <pthread.h>
#include <string.h>

/* The messages of the exchange that a rank is in. For each peer, the next that is not yet done. */
typedef struct queue {
    const rt_message *messages;
    size_t count, next[MAX_TEST_RANKS];
} queue;

typedef struct rank_state {
    pthread_t thread;
    rt_transport *transport;
    queue sends, receives;
    size_t pending;
    bool gone;
} rank_state;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static rank_outcome outcomes[MAX_TEST_RANKS];
static struct job {
    int world_size, victim;
    uint64_t fatal_exchange;
    rank_fn work;
    void *context;
    const char *misuse;
    rank_state ranks[MAX_TEST_RANKS];
} job;

static const rt_message *next_for(queue *list, int peer)
{
    size_t *at = &list->next[peer];
    while (*at < list->count && list->messages[*at].peer != peer)
        ++*at;
    return *at < list->count ? &list->messages[*at] : NULL;
}

static void deliver(int from, int to)
{
    rank_state *sender = &job.ranks[from], *receiver = &job.ranks[to];
    const rt_message *send, *receive;
    while ((send = next_for(&sender->sends, to)) &&
           (receive = next_for(&receiver->receives, from))) {
        if (send->size != receive->size || !send->size || from == to) {
            job.misuse = "a message is empty, is for its sender, or has two sizes";
            return;
        }
        memcpy(receive->bytes, send->bytes, send->size);
        outcomes[from].bytes_sent += send->size;
        sender->sends.next[to]++;
        receiver->receives.next[from]++;
        sender->pending--;
        receiver->pending--;
    }
}

static bool all_stuck(void)
{
    for (int rank = 0; rank < job.world_size; rank++) {
        if (!job.ranks[rank].gone && !job.ranks[rank].pending)
            return false;
    }
    return true;
}

static rt_status exchange(void *context, const rt_message *sends, size_t send_count,
                          const rt_message *receives, size_t receive_count, rt_error *err)
{
    rank_state *self = context;
    int rank = (int)(self - job.ranks);
    if (outcomes[rank].exchanges++ == job.fatal_exchange && rank == job.victim)
        return rt_fail(err, RT_ERR_IO, "killed");

    pthread_mutex_lock(&lock);
    self->sends = (queue){sends, send_count};
    self->receives = (queue){receives, receive_count};
    self->pending = send_count + receive_count;
    for (int peer = 0; peer < job.world_size; peer++) {
        deliver(rank, peer);
        deliver(peer, rank);
    }
    pthread_cond_broadcast(&changed);
    while (self->pending && !all_stuck())
        pthread_cond_wait(&changed, &lock);
    bool stuck = self->pending;
    if (stuck && job.victim < 0 && !job.misuse)
        job.misuse = "a rank would wait for ever";
    self->sends.count = self->receives.count = self->pending = 0;
    pthread_mutex_unlock(&lock);
    return stuck ? rt_fail(err, RT_ERR_IO, "a peer never answered") : RT_OK;
}

static void *run_rank(void *context)
{
    rank_state *self = context;
    rank_outcome *outcome = &outcomes[self - job.ranks];
    outcome->status = job.work(self->transport, job.context, &outcome->error);
    pthread_mutex_lock(&lock);
    self->gone = true;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    return NULL;
}

const rank_outcome *run_ranks_and_kill(int world_size, rank_fn work, void *context, int victim,
                                       uint64_t index)
{
    require(world_size <= MAX_TEST_RANKS);
    job = (struct job){world_size, victim, index, work, context};
    memset(outcomes, 0, sizeof outcomes);
    rt_transport_ops ops = {.struct_size = sizeof ops, .exchange = exchange};
    spare_allocations(true);
    for (int rank = 0; rank < world_size; rank++)
        require_ok(rt_transport_new(&ops, &job.ranks[rank], rank, world_size,
                                    &job.ranks[rank].transport, &test_error));
    spare_allocations(false);

    for (int rank = 0; rank < world_size; rank++)
        require(pthread_create(&job.ranks[rank].thread, NULL, run_rank, &job.ranks[rank]) == 0);
    for (int rank = 0; rank < world_size; rank++) {
        require(pthread_join(job.ranks[rank].thread, NULL) == 0);
        rt_transport_free(job.ranks[rank].transport);
    }
    if (job.misuse)
        fail_at(job.misuse, __FILE__, __LINE__);
    return outcomes;
}

const rank_outcome *run_ranks(int world_size, rank_fn work, void *context)
{
    return run_ranks_and_kill(world_size, work, context, -1, 0);
}

rt_status run_ranks_as_one(int world_size, rank_fn work, void *context)
{
    const rank_outcome *all = run_ranks(world_size, work, context);
    for (int rank = 1; rank < world_size; rank++) {
        if (all[0].status != RT_OK || all[rank].status != RT_OK)
            assert_string_equal(all[rank].error.message, all[0].error.message);
        assert_int_equal(all[rank].status, all[0].status);
    }
    return rt_error_pass_on(all[0].status, &all[0].error, &test_error);
}
