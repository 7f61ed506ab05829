/* The executor: hands a plan's tasks to threads, and settles checksums at the end.
 * Devices start on their own copies first. Tasks are the batches of stretches, then the bands. */
#include "engine/internal.h"

#include "base/pool.h"

typedef struct execution {
    rt_plan *plan;
    atomic_size_t batches_taken[RT_MAX_WORKERS]; /* From each worker's lane. */
    atomic_uint_fast64_t next_band, bytes_done;
    atomic_uint_fast64_t task_limit; /* After a failure, only earlier tasks still run. */
    /* Guarded by `lock`. The earliest task's failure is kept, so that timing does not choose. */
    pthread_mutex_t lock;
    rt_status status;
    uint64_t failed_task;
    const rt_transfer *failed_transfer;
    rt_error error;
} execution;

static void record_failure(execution *run, uint64_t task, const rt_transfer *transfer,
                           rt_error *err)
{
    const rt_plan *plan = run->plan;
    pthread_mutex_lock(&run->lock);
    bool fatal = true;
    if (err->status == RT_ERR_CORRUPT && plan->on_damage && transfer) {
        rt_error damage = *err;
        fatal = plan->on_damage(plan->damage_context, transfer->from.entry->label.name,
                                damage.message, err) != RT_OK;
    }
    if (fatal && (run->status == RT_OK || task < run->failed_task)) {
        run->status = err->status;
        run->failed_task = task;
        run->failed_transfer = transfer;
        run->error = *err;
        run->task_limit = RT_MIN(task, run->task_limit);
    }
    if (err->status == RT_ERR_CANCELLED)
        run->task_limit = 0;
    pthread_mutex_unlock(&run->lock);
}

static rt_status run_batch(const rt_plan *plan, size_t batch, uint64_t *bytes, rt_error *err)
{
    const size_t *ends = plan->batch_ends.items;
    for (size_t i = batch ? ends[batch - 1] : 0; i < ends[batch]; i++)
        RT_TRY(rt_stretch_run(plan, &plan->stretches.items[i], bytes, err));
    return RT_OK;
}

/* A worker's tasks only go up, so `*cursor` finds each band's transfer by walking forwards. */
static rt_status run_band(const rt_plan *plan, unsigned worker, uint64_t band,
                          const rt_transfer **cursor, uint64_t *bytes, rt_error *err)
{
    const rt_transfer *transfer = *cursor ? *cursor : plan->transfers.items;
    while (transfer->bands_end <= band)
        transfer++;
    *cursor = transfer;
    uint64_t first = transfer == plan->transfers.items ? 0 : transfer[-1].bands_end;
    rt_status status =
        rt_band_run(plan, &plan->workspaces[worker], transfer, band - first, bytes, err);
    if (status == RT_ERR_IO || status == RT_ERR_FORMAT)
        rt_error_append(err, " (at tensor '%s')", transfer->from.entry->label.name);
    return status;
}

static rt_status report_progress(const rt_plan *plan, uint64_t done, rt_error *err)
{
    const rt_run_opts *opts = &plan->opts;
    if (opts->progress && !opts->progress(opts->progress_context, done, plan->total_bytes))
        return rt_fail(err, RT_ERR_CANCELLED, "interrupted");
    return RT_OK;
}

rt_status rt_plan_report_done(const rt_plan *plan, rt_error *err)
{
    return report_progress(plan, plan->total_bytes, err);
}

/* Each worker starts on its own lane of batches, so a plan that runs again finds its data in the
 * same cores' caches. Then it helps with the other lanes, and last takes bands in order. */
static uint64_t take_task(execution *run, unsigned worker, unsigned *lanes_done)
{
    size_t lanes = run->plan->worker_count, batch_count = run->plan->batch_ends.count;
    for (; *lanes_done < lanes; ++*lanes_done) {
        size_t lane = (worker + *lanes_done) % lanes;
        size_t batch = batch_count * lane / lanes + run->batches_taken[lane]++;
        if (batch < batch_count * (lane + 1) / lanes && batch < run->task_limit)
            return batch;
    }
    return batch_count + run->next_band++;
}

static void work(void *context, unsigned worker)
{
    execution *run = context;
    const rt_plan *plan = run->plan;
    size_t batch_count = plan->batch_ends.count;
    const rt_transfer *transfer = NULL;
    rt_error err;
    unsigned lanes_done = 0;
    for (uint64_t task; (task = take_task(run, worker, &lanes_done)) < run->task_limit;) {
        uint64_t bytes = 0;
        rt_status status = task < batch_count ? run_batch(plan, task, &bytes, &err)
                                              : run_band(plan, worker, task - batch_count,
                                                         &transfer, &bytes, &err);
        uint64_t done = atomic_fetch_add(&run->bytes_done, bytes) + bytes;
        if (status == RT_OK && worker == 0)
            status = report_progress(plan, done, &err);
        if (status != RT_OK) {
            err.status = status;
            record_failure(run, task, transfer, &err);
        }
    }
}

static rt_status settle(rt_plan *plan, rt_ledger *ledger, rt_error *err)
{
    const rt_workspace *space = &plan->workspaces[0];
    return rt_ledger_settle(&plan->ledgers, ledger, space->stage, space->stage_size, err);
}

static bool find_failed_checksum(execution *run, const rt_operand *operand)
{
    for (size_t i = 0; i < operand->count; i++) {
        rt_ledger *ledger = rt_ledgers_find(&run->plan->ledgers, operand->pieces[i]->view.storage);
        rt_error err;
        if (ledger && settle(run->plan, ledger, &err) == RT_ERR_CORRUPT) {
            run->status = RT_ERR_CORRUPT;
            run->error = err;
            return true;
        }
    }
    return false;
}

/* A flipped bit can show first as an overflow or as replicas that differ. A checksum that then
 * fails is the real cause, and names the right file. */
static void prefer_failed_checksum(execution *run)
{
    const rt_transfer *transfer = run->failed_transfer;
    if (!transfer || (run->status != RT_ERR_CORRUPT && run->status != RT_ERR_OVERFLOW))
        return;
    if (!find_failed_checksum(run, &transfer->from))
        find_failed_checksum(run, transfer->is_visit ? &transfer->to : &transfer->scales);
}

static rt_status close_ledger(rt_plan *plan, rt_ledger *ledger, rt_error *err)
{
    const rt_storage *storage = ledger->storage;
    if (ledger->summed < storage->size && ledger->planned < storage->piece_bytes) {
        plan->totals.checksums_skipped++;
        return RT_OK;
    }
    rt_status status = settle(plan, ledger, err);
    plan->totals.checksums_passed += status == RT_OK;
    if (status != RT_ERR_CORRUPT || !plan->on_damage)
        return status;
    rt_error damage = *err;
    return plan->on_damage(plan->damage_context, ledger->tensor, damage.message, err);
}

rt_status rt_plan_run(rt_plan *plan, rt_error *err)
{
    RT_TRY(rt_plan_finish(plan, err));
    RT_TRY(report_progress(plan, 0, err));
    rt_ledgers_reset(&plan->ledgers);
    plan->totals.checksums_passed = plan->totals.checksums_skipped = 0;

    RT_TRY(rt_offloads_run(plan, err));
    execution run = {.plan = plan,
                     .bytes_done = plan->offloaded_bytes,
                     .task_limit = plan->batch_ends.count + plan->band_count,
                     .lock = PTHREAD_MUTEX_INITIALIZER};
    rt_pool_run(plan->worker_count, work, &run);
    pthread_mutex_destroy(&run.lock);
    prefer_failed_checksum(&run);
    plan->totals.checksums_passed = plan->ledgers.whole_checks;
    for (size_t i = 0; run.status == RT_OK && i < plan->ledgers.all.count; i++)
        run.status = close_ledger(plan, plan->ledgers.all.items[i], &run.error);
    if (run.status == RT_OK)
        return rt_plan_report_done(plan, err);
    if (err)
        *err = run.error;
    return run.status;
}
