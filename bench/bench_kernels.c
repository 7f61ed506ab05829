/* Casts 1 GiB of random weights in memory, against memcpy of the same input on the same threads.
 * Prints `name, our seconds, floor's name, floor's seconds, largest allowed ratio` with tabs. */
#include "base/numbers.h"
#include "base/pool.h"
#include "kernels/isa.h"

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    WEIGHTS = 1 << 28,
    ROUNDS = 7
};

/* One pass over the weights, in a share for each thread. Shares are as large as they can be, so
 * that memcpy may take its path for large copies. */
typedef struct pass {
    const float *weights;
    char *output;
    rt_dtype dtype; /* RT_F32 stands for memcpy. */
    unsigned shares;
    atomic_uint next_share;
} pass;

static void run_shares(void *context, unsigned worker)
{
    (void)worker;
    pass *p = context;
    for (size_t share; (share = atomic_fetch_add(&p->next_share, 1)) < p->shares;) {
        size_t first = WEIGHTS * share / p->shares;
        size_t count = WEIGHTS * (share + 1) / p->shares - first;
        char *to = p->output + first * rt_dtype_size(p->dtype);
        if (p->dtype == RT_F32)
            memcpy(to, p->weights + first, count * sizeof(float));
        else
            rt_cast(RT_F32, p->weights + first, p->dtype, to, count);
    }
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static double time_pass(const float *weights, char *output, rt_dtype dtype)
{
    pass p = {weights, output, dtype, RT_MIN(rt_processor_count(), RT_MAX_WORKERS)};
    double start = now();
    rt_pool_run(p.shares, run_shares, &p);
    return now() - start;
}

/* Bell-shaped about zero, like a trained layer's. */
static void fill_randomly(float *weights)
{
    uint64_t state = 1;
    for (size_t i = 0; i < WEIGHTS; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        int32_t sum = (int32_t)(state >> 40) - (int32_t)(state >> 16 & 0xFFFFFF);
        weights[i] = (float)sum * 0.05f / 0x1p24f;
    }
}

static void measure(const char *name, rt_dtype dtype, const float *weights, char *output)
{
    double ours = INFINITY, copy = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        copy = fmin(copy, time_pass(weights, output, RT_F32));
        ours = fmin(ours, time_pass(weights, output, dtype));
    }
    printf("f32 to %s kernel (%s)\t%.4f\tmemcpy\t%.4f\t1.0\n", name, rt_isa_name(), ours, copy);
}

int main(void)
{
    float *weights = aligned_alloc(RT_LINE_BYTES, WEIGHTS * sizeof(float));
    char *output = aligned_alloc(RT_LINE_BYTES, WEIGHTS * sizeof(float));
    bool has_memory = weights && output;
    if (has_memory) {
        fill_randomly(weights);
        measure("bf16", RT_BF16, weights, output);
        measure("f16", RT_F16, weights, output);
    } else {
        fputs("bench_kernels: cannot allocate 2 GiB\n", stderr);
    }
    free(weights);
    free(output);
    return has_memory ? EXIT_SUCCESS : EXIT_FAILURE;
}
