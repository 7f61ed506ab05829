#include "jobs/convert.h"

#include "formats/safetensors/ranks.h"
#include "jobs/checkpoint.h"
#include "jobs/report.h"
#include "jobs/rewrite.h"
#include "jobs/staging.h"
#include "layout/family.h"

#define DEFAULT_MAX_FILE_SIZE UINT64_C(5000000000)
#define KNOWN_FLAGS (RT_CONVERT_FORCE | RT_CONVERT_DRY_RUN | RT_CONVERT_NO_SYNC)

typedef struct conversion {
    rt_convert_opts opts;
    rt_rewrite rewrite;
    rt_layout *tp_layout;
    rt_text tp_text;
    const rt_format *format;
    rt_output output;
    rt_plan *plan;
    rt_staging staging;
    rt_report *report;
    rt_arena arena;
} conversion;

/* Applies the options that decide which tensors there are, and where they go. */
static rt_status apply_options(conversion *job, const rt_catalog *source, rt_error *err)
{
    const rt_convert_opts *opts = &job->opts;
    if (opts->tp && opts->layout)
        return rt_fail(err, RT_ERR_ARG, "give --tp or --layout, not both");
    if (opts->tp > RT_MAX_RANKS)
        return rt_fail(err, RT_ERR_LIMIT, "--tp exceeds the limit of %d ranks", RT_MAX_RANKS);
    RT_TRY(rt_rewrite_run(source, opts, &job->rewrite, err));
    if (!opts->tp)
        return RT_OK;
    return rt_family_layout(job->rewrite.result, (int)opts->tp, &job->tp_layout, &job->tp_text,
                            &job->report->notes, err);
}

static rt_status arrange(conversion *job, const rt_catalog *source, const char *destination,
                         rt_error *err)
{
    const rt_convert_opts *opts = &job->opts;
    rt_output *output = &job->output;
    RT_TRY(rt_format_choose(destination, opts->format, source->origin.format, &job->format,
                            &output->is_folder, err));
    RT_TRY(apply_options(job, source, err));
    output->destination = destination;
    output->layout = opts->tp ? job->tp_layout : opts->layout;
    output->max_file_size = opts->max_file_size ? opts->max_file_size : DEFAULT_MAX_FILE_SIZE;
    output->source = job->rewrite.result;
    return rt_output_arrange(output, job->format, err);
}

static rt_status plan_copy(conversion *job, const rt_output_file *file, rt_error *err)
{
    int64_t size = (int64_t)file->size;
    rt_view from = {file->copy_of};
    rt_view to = {rt_storage_in_file(&job->arena, file->file, 0, file->size, err)};
    if (!to.storage)
        return RT_ERR_NOMEM;
    return rt_plan_add_copy(job->plan, file->name, 1, &size, RT_U8, &from, RT_U8, &to, err);
}

static rt_status plan_all(conversion *job, rt_error *err)
{
    const rt_output *output = &job->output;
    RT_TRY(rt_plan_new(job->opts.run, &job->plan, err));
    for (size_t i = 0; i < output->source->entries.count; i++)
        RT_TRY(rt_plan_add(job->plan, output->source->entries.items[i],
                           output->target->entries.items[i], err));
    for (size_t i = 0; i < output->files.count; i++) {
        if (output->files.items[i]->copy_of)
            RT_TRY(plan_copy(job, output->files.items[i], err));
    }
    return rt_plan_finish(job->plan, err);
}

static rt_status fill_report(const conversion *job, rt_error *err)
{
    const rt_output *output = &job->output;
    rt_report *report = job->report;
    RT_TRY(rt_report_add_notes(report, output->target, err));
    RT_TRY(rt_report_add_totals(report, job->plan, err));
    rt_report_count_tensors(report, output->source);
    report->info.format = job->format->name;
    for (const rt_catalog *catalog = output->target; catalog; catalog = catalog->parent)
        report->info.memory += catalog->arena.size;
    for (size_t i = 0; i < output->files.count; i++) {
        const rt_output_file *file = output->files.items[i];
        RT_TRY(rt_report_add_file(report, rt_file_name(file->file), file->size, err));
    }
    return RT_OK;
}

static rt_status write_all(conversion *job, rt_destination *place, rt_error *err)
{
    rt_output *output = &job->output;
    RT_TRY(rt_staging_sweep(place, output->part != NULL, &job->arena, err));
    RT_TRY(rt_destination_check_space(place, output, &job->arena, err));
    RT_TRY(rt_staging_begin(&job->staging, place, output, !(job->opts.flags & RT_CONVERT_NO_SYNC),
                            err));
    RT_TRY(rt_plan_run(job->plan, err));
    RT_TRY(job->format->seal(output, err));
    RT_TRY(rt_fileset_check_unchanged(output->source->origin.files, err));
    RT_TRY(rt_staging_flush(&job->staging, output, err));
    RT_TRY(fill_report(job, err));
    /* Syncing takes long, and an interrupt during it should still leave the old destination. */
    RT_TRY(rt_plan_report_done(job->plan, err));
    /* Someone may have put something at the destination in the meantime. */
    RT_TRY(
        rt_destination_check(output, job->opts.flags & RT_CONVERT_FORCE, &job->arena, place, err));
    return rt_staging_commit(&job->staging, place, err);
}

static rt_status rehearse(conversion *job, const rt_destination *place, rt_error *err)
{
    rt_error shortage;
    if (rt_destination_check_space(place, &job->output, &job->arena, &shortage) != RT_OK)
        RT_TRY(rt_notes_add(&job->report->notes, err, "%s", shortage.message));
    return fill_report(job, err);
}

static rt_status convert(conversion *job, const rt_catalog *source, const char *destination,
                         rt_error *err)
{
    rt_destination place;
    RT_TRY(rt_report_new(&job->report, err));
    RT_TRY(arrange(job, source, destination, err));
    RT_TRY(rt_destination_check(&job->output, job->opts.flags & RT_CONVERT_FORCE, &job->arena,
                                &place, err));
    RT_TRY(plan_all(job, err));
    return job->opts.flags & RT_CONVERT_DRY_RUN ? rehearse(job, &place, err)
                                                : write_all(job, &place, err);
}

static rt_status finish(conversion *job, rt_status status, rt_report **report)
{
    rt_plan_free(job->plan);
    rt_output_free(&job->output);
    rt_staging_end(&job->staging);
    rt_layout_free(job->tp_layout);
    rt_text_free(&job->tp_text);
    rt_rewrite_free(&job->rewrite);
    rt_arena_free(&job->arena);
    return rt_report_deliver(job->report, status, report);
}

rt_status rt_convert(const rt_checkpoint *source, const char *destination,
                     const rt_convert_opts *opts, rt_report **report, rt_error *err)
{
    if (report)
        *report = NULL;
    if (!source || !destination || !*destination)
        return rt_fail(err, RT_ERR_ARG, "a conversion needs a source and a destination");
    conversion job = {0};
    RT_TRY(rt_options_read(opts, KNOWN_FLAGS, &job.opts, sizeof job.opts, err));
    return finish(&job, convert(&job, source->catalog, destination, err), report);
}

rt_status rt_tp_layout_text(const rt_checkpoint *source, const rt_convert_opts *opts, char **out,
                            rt_error *err)
{
    if (!source || !out)
        return rt_fail(err, RT_ERR_ARG, "rt_tp_layout_text: an argument is NULL");
    *out = NULL;
    conversion job = {0};
    RT_TRY(rt_options_read(opts, KNOWN_FLAGS, &job.opts, sizeof job.opts, err));
    if (!job.opts.tp)
        return rt_fail(err, RT_ERR_ARG, "a model's layout needs --tp N, the number of ranks");
    RT_TRY(rt_report_new(&job.report, err));
    rt_status status = apply_options(&job, source->catalog, err);
    if (status == RT_OK) {
        *out = job.tp_text.bytes;
        job.tp_text = (rt_text){0};
    }
    return finish(&job, status, NULL);
}

rt_status rt_convert_part(const rt_catalog *source, const rt_rank_part *part, const char *folder,
                          uint32_t flags, const rt_run_opts *run, rt_error *err)
{
    if (part->rank_count > RT_MAX_RANKS)
        return rt_fail(err, RT_ERR_LIMIT, "%s: %d ranks exceed the limit of %d", folder,
                       part->rank_count, RT_MAX_RANKS);
    conversion job = {.opts = {.flags = flags, .run = run}, .output.part = part};
    const char *path = rt_arena_format(&job.arena, err, "%s/" RT_RANK_FILE_NAME, folder, part->rank,
                                       part->rank_count);
    return finish(&job, path ? convert(&job, source, path, err) : RT_ERR_NOMEM, NULL);
}
