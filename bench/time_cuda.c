/* Times the CUDA back end on a checkpoint's tensors, for bench_cuda.py.
 * Usage: time_cuda CHECKPOINT ROUNDS. For each round of each case, it prints a name and seconds. */
#include <retensor/cuda.h>
#include <retensor/retensor.h>

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum {
    SKIPPED = 77
};

static rt_error error;
static rt_device *gpu;

static void check(rt_status status)
{
    if (status != RT_OK) {
        fprintf(stderr, "%s\n", error.message);
        exit(status == RT_ERR_UNSUPPORTED && !gpu ? SKIPPED : EXIT_FAILURE);
    }
}

/* The time, once the GPU is idle. */
static double now(void)
{
    check(rt_cuda_synchronize(gpu, &error));
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void report(const char *name, double started)
{
    printf("%s %.9f\n", name, now() - started);
}

static rt_tree *load(const char *path, rt_device *device)
{
    rt_checkpoint *file;
    rt_tree *module;
    rt_load_opts opts = RT_LOAD_OPTS_INIT;
    opts.device = device;
    check(rt_checkpoint_open(path, NULL, &file, &error));
    check(rt_load(file, &opts, &module, NULL, &error));
    rt_checkpoint_close(file);
    return module;
}

static void time_module(const char *path)
{
    double started = now();
    rt_tree *module = load(path, gpu);
    report("load", started);
    rt_tree_free(module);

    module = load(path, NULL);
    rt_module_opts opts = RT_MODULE_OPTS_INIT;
    opts.device = gpu;
    started = now();
    check(rt_module_convert(module, &opts, &error));
    report("move", started);

    opts.dtype = RT_BF16;
    started = now();
    check(rt_module_convert(module, &opts, &error));
    report("convert", started);
    rt_tree_free(module);
}

static void time_gather(const char *name, rt_tensor *const *tensors, size_t count, rt_dtype dtype,
                        long rounds)
{
    rt_tensor *vector;
    rt_copy_plan *plan;
    check(rt_vector_from_tensors(tensors, count, dtype, NULL, &vector, &error));
    check(rt_copy_plan_gather(tensors, count, vector, NULL, &plan, &error));
    for (long round = 0; round < rounds; round++) {
        double started = now();
        check(rt_copy_plan_run(plan, &error));
        report(name, started);
    }
    rt_copy_plan_free(plan);
    rt_tensor_release(vector);
}

static void time_gathers(const char *path, long rounds)
{
    rt_tree *module = load(path, gpu);
    size_t count = rt_tree_describe(module)->child_count;
    rt_tensor **tensors = calloc(count, sizeof *tensors);
    if (!tensors)
        exit(EXIT_FAILURE);
    for (size_t i = 0; i < count; i++)
        tensors[i] = rt_leaf_tensor(rt_tree_describe(rt_tree_child(module, i))->leaf);
    time_gather("gather", tensors, count, RT_F32, rounds);
    time_gather("gather_bf16", tensors, count, RT_BF16, rounds);
    free((void *)tensors);
    rt_tree_free(module);
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: time_cuda CHECKPOINT ROUNDS\n");
        return EXIT_FAILURE;
    }
    long rounds = strtol(argv[2], NULL, 10);
    check(rt_cuda_open(0, NULL, &gpu, &error));
    for (long round = 0; round < rounds; round++)
        time_module(argv[1]);
    if (rounds > 0)
        time_gathers(argv[1], rounds);
    rt_device_release(gpu);
    return EXIT_SUCCESS;
}
