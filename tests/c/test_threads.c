/* Jobs on many threads and many jobs at once, with everything that they share under strain: the
 * pool, descriptors, decoders, the temporary file, checksums and the first failure. */
#include "support/file_system.h"
#include "support/scene.h"

#include "base/error.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

enum {
    TENSORS = 10,
    CALLERS = 3
};

static const rt_run_opts crowded = {sizeof crowded, .threads = 6, .memory = 3 << 20};

static int write_ranks(void **state)
{
    (void)state;
    static const char text[] = "{\"mesh\": {\"dp\": 2, \"tp\": 3}, \"tensors\": ["
                               "{\"match\": \"w*\", \"split\": [null, \"tp\"]},"
                               "{\"match\": \"*\", \"split\": [\"dp\", \"tp\"]}]}";
    pretend.descriptor_limit = 8;
    rt_layout *layout;
    rt_checkpoint *source;
    require_ok(rt_layout_parse(text, sizeof text - 1, &layout, &test_error));
    require_ok(rt_checkpoint_open(SAMPLES "/large.npz", NULL, &source, &test_error));
    rt_convert_opts opts = {sizeof opts, RT_CONVERT_NO_SYNC, &crowded, .layout = layout};
    require_ok(rt_convert(source, scratch_path("ranks"), &opts, NULL, &test_error));
    rt_checkpoint_close(source);
    rt_layout_free(layout);
    return 0;
}

typedef struct caller {
    pthread_t thread;
    const rt_checkpoint *deflated, *ranks;
    const char *destination;
    size_t differences, checksums;
    rt_error err;
} caller;

static rt_status call_everything(caller *c)
{
    rt_report *report;
    rt_diff_opts diff = {sizeof diff, .run = &crowded};
    RT_TRY(rt_diff(c->deflated, c->ranks, &diff, &report, &c->err));
    c->differences = rt_report_describe(report)->finding_count;
    rt_report_free(report);
    rt_convert_opts opts = {sizeof opts, RT_CONVERT_NO_SYNC, &crowded, .dtype = RT_BF16};
    RT_TRY(rt_convert(c->ranks, c->destination, &opts, &report, &c->err));
    c->checksums = rt_report_describe(report)->checksums_passed;
    rt_report_free(report);
    return RT_OK;
}

static void *run_caller(void *c)
{
    return call_everything(c) == RT_OK ? c : NULL;
}

static void callers_share_checkpoints_and_a_folder(void **state)
{
    (void)state;
    rt_checkpoint *deflated, *ranks;
    require_ok(rt_checkpoint_open(SAMPLES "/large.npz", NULL, &deflated, &test_error));
    require_ok(rt_checkpoint_open(scratch_path("ranks"), NULL, &ranks, &test_error));
    const char *const names[CALLERS] = {"new/a.pt", "new/b.safetensors", "new/c"};
    caller callers[CALLERS];
    for (int i = 0; i < CALLERS; i++) {
        callers[i] = (caller){.deflated = deflated, ranks, scratch_path(names[i])};
        require(pthread_create(&callers[i].thread, NULL, run_caller, &callers[i]) == 0);
    }
    void *results[CALLERS];
    for (int i = 0; i < CALLERS; i++)
        require(pthread_join(callers[i].thread, &results[i]) == 0);
    for (int i = 0; i < CALLERS; i++) {
        if (!results[i])
            fail_at(callers[i].err.message, __FILE__, __LINE__);
        require(callers[i].differences == 0 && callers[i].checksums == (size_t)6 * TENSORS);
    }
    rt_checkpoint_close(deflated);
    rt_checkpoint_close(ranks);
}

/* Relaxed, so that counting hides no race from ThreadSanitizer. */
static atomic_long transfers_to_go;

static int fail_from_some_transfer_on(const char *call)
{
    bool counts = strcmp(call, "pread") == 0 || strcmp(call, "pwrite") == 0;
    return counts && atomic_fetch_sub_explicit(&transfers_to_go, 1, memory_order_relaxed) <= 0 ? EIO
                                                                                               : 0;
}

static void threads_that_fail_together_leave_the_old_destination(void **state)
{
    (void)state;
    scene s = scene_open((job){"large.npz", "out.safetensors", .opts = {.run = &crowded}});
    size_t descriptors = descriptor_count();
    long transfers = 30;
    for (;; transfers += transfers / 2) {
        transfers_to_go = transfers;
        pretend.before = fail_from_some_transfer_on;
        rt_status status = scene_run(&s);
        pretend.before = NULL;
        if (status == RT_OK)
            break;
        require_error(status, RT_ERR_IO, strerror(EIO));
        require(scene_all(&s) == s.before);
    }
    require(transfers > 100 && scene_all(&s) == s.after && descriptor_count() == descriptors);
}

static void threads_find_damage_together(void **state)
{
    (void)state;
    int file = open(scratch_path("ranks/rank-00004-of-00006.safetensors"), O_WRONLY | O_CLOEXEC);
    require(file >= 0);
    for (off_t at = lseek(file, 0, SEEK_END) - 1; at > 10000; at -= 50000)
        require(pwrite(file, "x", 1, at) == 1);
    require(close(file) == 0);

    rt_checkpoint *ranks;
    rt_report *report;
    require_ok(rt_checkpoint_open(scratch_path("ranks"), NULL, &ranks, &test_error));
    require_ok(rt_verify(ranks, &crowded, &report, &test_error));
    require(rt_report_describe(report)->checksums_passed == (size_t)5 * TENSORS);
    require(rt_report_describe(report)->finding_count >= TENSORS);
    rt_report_free(report);
    rt_convert_opts opts = {sizeof opts, RT_CONVERT_NO_SYNC, &crowded};
    require_error(rt_convert(ranks, scratch_path("damaged"), &opts, NULL, &test_error),
                  RT_ERR_CORRUPT, "rank-00004-of-00006.safetensors: tensor");
    rt_checkpoint_close(ranks);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(callers_share_checkpoints_and_a_folder),
        cmocka_unit_test(threads_that_fail_together_leave_the_old_destination),
        cmocka_unit_test(threads_find_damage_together),
    };
    return cmocka_run_group_tests(tests, write_ranks, NULL);
}
