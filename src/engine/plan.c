/* Making and freeing a plan, and sharing its memory out among threads. */
#include "engine/internal.h"

#include "base/pool.h"

#define DEFAULT_THREADS 8
#define DEFAULT_MEMORY (40 * RT_MIB)
#define LEAST_MEMORY_PER_THREAD (16 * RT_KIB)
#define LARGEST_BAND_MEMORY (24 * RT_MIB)

static rt_status settle_options(rt_plan *plan, const rt_run_opts *given, rt_error *err)
{
    rt_run_opts *opts = &plan->opts;
    RT_TRY(rt_options_read(given, RT_RUN_ALLOW_OVERFLOW | RT_RUN_FIRST_REPLICA, opts, sizeof *opts,
                           err));
    if (!opts->threads) {
        unsigned processors = rt_processor_count();
        opts->threads = RT_MIN(processors, DEFAULT_THREADS);
    }
    opts->memory = opts->memory ? opts->memory : DEFAULT_MEMORY;
    if (opts->memory < LEAST_MEMORY_PER_THREAD)
        return rt_fail(err, RT_ERR_ARG, "--memory must be at least 16KiB");
    opts->threads = RT_MIN(opts->threads, RT_MAX_WORKERS);
    opts->threads = RT_MIN(opts->threads, opts->memory / LEAST_MEMORY_PER_THREAD);

    size_t share = opts->memory / RT_MAX(opts->threads, 1);
    plan->stage_size =
        RT_MIN(share / 4, RT_TASK_BYTES + 8 * RT_KIB) / RT_LINE_BYTES * RT_LINE_BYTES;
    plan->band_limit = RT_MIN(share - plan->stage_size, LARGEST_BAND_MEMORY);
    return RT_OK;
}

rt_status rt_plan_new(const rt_run_opts *opts, rt_plan **out, rt_error *err)
{
    rt_plan *plan = *out = rt_alloc(1, sizeof *plan, err);
    if (!plan)
        return RT_ERR_NOMEM;
    rt_ledgers_init(&plan->ledgers);
    rt_status status = settle_options(plan, opts, err);
    if (status != RT_OK) {
        rt_plan_free(plan);
        *out = NULL;
    }
    return status;
}

void rt_plan_free(rt_plan *plan)
{
    if (!plan)
        return;
    for (unsigned i = 0; plan->workspaces && !plan->borrows_buffers && i < plan->worker_count; i++)
        free(plan->workspaces[i].stage);
    free(plan->stretches.items);
    free(plan->batch_ends.items);
    free(plan->transfers.items);
    rt_offloads_free(plan);
    rt_ledgers_free(&plan->ledgers);
    rt_arena_free(&plan->arena);
    free(plan);
}

void rt_plan_on_damage(rt_plan *plan, rt_damage_fn report, void *context)
{
    plan->on_damage = report;
    plan->damage_context = context;
}

void rt_plan_keep_all_ledgers(rt_plan *plan)
{
    plan->keeps_all_ledgers = true;
}

const rt_plan_totals *rt_plan_describe(const rt_plan *plan)
{
    return &plan->totals;
}

static rt_status allocate_workspaces(rt_plan *plan, rt_workspace *spaces, size_t size,
                                     rt_error *err)
{
    for (unsigned i = 0; size && i < plan->worker_count; i++) {
        unsigned char *memory = rt_alloc_buffer(size, err);
        if (!memory) {
            while (i--)
                free(spaces[i].stage);
            return RT_ERR_NOMEM;
        }
        spaces[i] =
            (rt_workspace){&plan->ledgers, memory, plan->stage_size, memory + plan->stage_size};
    }
    return RT_OK;
}

static unsigned count_workers(const rt_plan *plan)
{
    /* Waking a thread costs about as much as a task, or a few small bands. */
    uint64_t host_bytes = plan->total_bytes - plan->offloaded_bytes;
    uint64_t worthwhile = RT_MAX(host_bytes / RT_TASK_BYTES, plan->band_count / 16);
    return (unsigned)RT_MAX(RT_MIN(plan->opts.threads, worthwhile), 1);
}

static rt_status borrow_workspaces(rt_plan *plan, const rt_plan *lender, rt_error *err)
{
    plan->borrows_buffers = true;
    plan->workspaces = rt_arena_copy(&plan->arena, lender->workspaces, plan->worker_count,
                                     sizeof *plan->workspaces, err);
    if (!plan->workspaces)
        return RT_ERR_NOMEM;
    for (unsigned i = 0; i < plan->worker_count; i++)
        plan->workspaces[i].ledgers = &plan->ledgers;
    return RT_OK;
}

rt_status rt_plan_finish_with(rt_plan *plan, rt_plan *const *others, size_t count, rt_error *err)
{
    size_t size = 0;
    for (size_t i = 0; i <= count; i++) {
        rt_plan *each = i ? others[i - 1] : plan;
        RT_TRY(rt_stretches_close_batch(each, err));
        RT_TRY(rt_offloads_prepare(each, err));
        each->worker_count = count_workers(each);
        plan->worker_count = RT_MAX(plan->worker_count, each->worker_count);
        if (each->band_count)
            size = RT_MAX(size, each->stage_size + each->band_memory);
    }
    rt_workspace *spaces = rt_arena_alloc(&plan->arena, plan->worker_count, sizeof *spaces, err);
    if (!spaces)
        return RT_ERR_NOMEM;
    RT_TRY(allocate_workspaces(plan, spaces, size, err));
    plan->workspaces = spaces;
    plan->totals.memory = size * plan->worker_count + plan->arena.size +
                          plan->transfers.capacity * sizeof(rt_transfer) +
                          plan->stretches.capacity * sizeof(rt_stretch);
    for (size_t i = 0; i < count; i++)
        RT_TRY(borrow_workspaces(others[i], plan, err));
    return RT_OK;
}

rt_status rt_plan_finish(rt_plan *plan, rt_error *err)
{
    return plan->workspaces ? RT_OK : rt_plan_finish_with(plan, NULL, 0, err);
}
