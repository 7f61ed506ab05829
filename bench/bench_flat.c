/* Gathers tensors into a flat buffer and scatters them back, against memcpy of the same bytes on
 * the same threads. Prints `name, our seconds, floor's name, floor's seconds, largest allowed
 * ratio`. */
#include "base/memory.h"
#include "base/numbers.h"
#include "base/pool.h"
#include "retensor/retensor.h"

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

enum {
    MOST_TENSORS = 10000,
    SECONDS = 2, /* For each case: on a shared machine, caches come and go over many rounds. */
    REPEATS = 3  /* In a row, so that each side is timed with its own data in the caches. */
};

typedef struct model {
    const char *name;
    double allowed_ratio;
    size_t count;
    int64_t total, lengths[MOST_TENSORS];
    void *memory[MOST_TENSORS];
    rt_tensor *tensors[MOST_TENSORS], *vector;
} model;

typedef struct plain_copy {
    char *from, *to;
    size_t size;
    unsigned shares;
    atomic_uint next_share;
} plain_copy;

static rt_error error;

static void must(rt_status status)
{
    if (status != RT_OK) {
        fprintf(stderr, "bench_flat: %s\n", error.message);
        exit(EXIT_FAILURE);
    }
}

static void *filled_buffer(size_t size)
{
    void *buffer = rt_alloc_buffer(size, &error);
    must(buffer ? RT_OK : RT_ERR_NOMEM);
    return memset(buffer, 1, size);
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void add(model *m, int64_t length)
{
    m->total += length;
    m->lengths[m->count] = length;
    m->memory[m->count++] = filled_buffer((size_t)length * sizeof(float));
}

/* A convolution, and the two parameters of its batch norm. */
static void add_layer(model *m, int64_t inputs, int64_t outputs, int64_t kernel)
{
    add(m, inputs * outputs * kernel * kernel);
    add(m, outputs);
    add(m, outputs);
}

static void build_resnet50(model *m)
{
    static const int blocks[] = {3, 4, 6, 3};
    int64_t inputs = 64;
    add_layer(m, 3, inputs, 7);
    for (int stage = 0; stage < 4; stage++) {
        int64_t width = 64 << stage;
        for (int block = 0; block < blocks[stage]; block++) {
            add_layer(m, inputs, width, 1);
            add_layer(m, width, width, 3);
            add_layer(m, width, 4 * width, 1);
            if (!block)
                add_layer(m, inputs, 4 * width, 1);
            inputs = 4 * width;
        }
    }
    add(m, inputs * 1000);
    add(m, 1000);
}

static void wrap_all(model *m)
{
    for (size_t i = 0; i < m->count; i++) {
        rt_dl_tensor foreign = {m->memory[i], RT_DL_CPU, 0, 1, {2, 32, 1}, &m->lengths[i]};
        must(rt_tensor_wrap_dlpack(&foreign, NULL, &m->tensors[i], &error));
    }
}

static void release_all(model *m)
{
    for (size_t i = 0; i < m->count; i++)
        rt_tensor_release(m->tensors[i]);
}

static void copy_shares(void *context, unsigned worker)
{
    (void)worker;
    plain_copy *copy = context;
    for (size_t share; (share = atomic_fetch_add(&copy->next_share, 1)) < copy->shares;) {
        size_t first = copy->size * share / copy->shares;
        memcpy(copy->to + first, copy->from + first,
               copy->size * (share + 1) / copy->shares - first);
    }
}

static void run_floor(void *context)
{
    plain_copy *copy = context;
    copy->next_share = 0;
    rt_pool_run(copy->shares, copy_shares, copy);
}

static void run_plan(void *plan)
{
    must(rt_copy_plan_run(plan, &error));
}

/* What a binding does for one call on another library's tensors, apart from moving their bytes. */
static void wrap_and_plan(void *context)
{
    model *m = context;
    rt_copy_plan *plan;
    wrap_all(m);
    must(rt_copy_plan_gather(m->tensors, m->count, m->vector, NULL, &plan, &error));
    rt_copy_plan_free(plan);
    release_all(m);
}

static double best_of(double best, void (*work)(void *), void *context)
{
    for (int i = 0; i < REPEATS; i++) {
        double start = now();
        work(context);
        best = fmin(best, now() - start);
    }
    return best;
}

static void report(const model *m, const char *what, rt_copy_plan *plan)
{
    size_t size = (size_t)m->total * sizeof(float);
    unsigned threads = rt_processor_count();
    plain_copy copy = {filled_buffer(size), filled_buffer(size), size, RT_MIN(threads, 8)};
    double ours = INFINITY, floor = INFINITY;
    for (double start = now(); now() < start + SECONDS;) {
        floor = best_of(floor, run_floor, &copy);
        ours = best_of(ours, run_plan, plan);
    }
    printf("%s, %zu %s\t%.6f\tthreaded memcpy\t%.6f\t%.1f\n", what, m->count, m->name, ours, floor,
           m->allowed_ratio);
    free(copy.from);
    free(copy.to);
}

static void measure_kept_plans(model *m)
{
    rt_copy_plan *gather, *scatter;
    wrap_all(m);
    must(rt_tensor_zeros(RT_F32, 1, &m->total, NULL, &m->vector, &error));
    must(rt_copy_plan_gather(m->tensors, m->count, m->vector, NULL, &gather, &error));
    must(rt_copy_plan_scatter(m->vector, m->tensors, m->count, NULL, &scatter, &error));
    report(m, "kept gather", gather);
    report(m, "kept scatter", scatter);
    rt_copy_plan_free(gather);
    rt_copy_plan_free(scatter);
    release_all(m);
}

static void measure_planning(model *m)
{
    double ours = INFINITY;
    for (double start = now(); now() < start + SECONDS;)
        ours = best_of(ours, wrap_and_plan, m);
    printf("wrap, plan and release, %zu %s\t%.6f\t200 ns each\t%.6f\t1.0\n", m->count, m->name,
           ours, 200e-9 * (double)m->count);
}

int main(void)
{
    static model resnet = {"ResNet-50 tensors", 1.2}, small = {"tensors of 256", 2.0};
    build_resnet50(&resnet);
    while (small.count < MOST_TENSORS)
        add(&small, 256);
    measure_kept_plans(&resnet);
    measure_kept_plans(&small);
    measure_planning(&small);
    return EXIT_SUCCESS;
}
