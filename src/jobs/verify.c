#include "jobs/checkpoint.h"
#include "jobs/report.h"

#include <math.h>
#include <string.h>

typedef struct verification {
    rt_report *report;
    rt_map messages; /* Each band of a damaged tensor says the same thing. */
} verification;

static rt_status record_damage(void *context, const char *tensor, const char *message,
                               rt_error *err)
{
    verification *job = context;
    rt_report *report = job->report;
    if (rt_map_get(&job->messages, message))
        return RT_OK;
    rt_finding finding = {RT_FINDING_DAMAGE, tensor, message, .max_abs_error = NAN,
                          .max_rel_error = NAN};
    RT_TRY(rt_report_add_finding(report, &finding, err));
    return rt_map_put(&job->messages, report->findings.items[report->findings.count - 1].message,
                      job, err);
}

static int by_message(const void *a, const void *b)
{
    return strcmp(((const rt_finding *)a)->message, ((const rt_finding *)b)->message);
}

static rt_status verify(const rt_catalog *catalog, rt_plan *plan, verification *job, rt_error *err)
{
    rt_report *report = job->report;
    RT_TRY(rt_catalog_check_expansion(catalog, err));
    rt_plan_on_damage(plan, record_damage, job);
    for (size_t i = 0; i < catalog->entries.count; i++)
        RT_TRY(rt_plan_add_visit(plan, catalog->entries.items[i], NULL, NULL, NULL, err));
    RT_TRY(rt_plan_run(plan, err));
    RT_TRY(rt_fileset_check_unchanged(catalog->origin.files, err));

    /* Threads find damage in any order. */
    if (report->findings.count)
        qsort(report->findings.items, report->findings.count, sizeof(rt_finding), by_message);
    rt_report_count_tensors(report, catalog);
    RT_TRY(rt_report_add_notes(report, catalog, err));
    return rt_report_add_totals(report, plan, err);
}

rt_status rt_verify(const rt_checkpoint *checkpoint, const rt_run_opts *opts, rt_report **report,
                    rt_error *err)
{
    if (!checkpoint || !report)
        return rt_fail(err, RT_ERR_ARG, "rt_verify: an argument is NULL");
    *report = NULL;
    verification job = {0};
    rt_plan *plan;
    RT_TRY(rt_plan_new(opts, &plan, err));
    rt_status status = rt_report_new(&job.report, err);
    if (status == RT_OK)
        status = verify(checkpoint->catalog, plan, &job, err);
    rt_map_free(&job.messages);
    rt_plan_free(plan);
    return rt_report_deliver(job.report, status, report);
}
