/* Moves a model and its input to a GPU, and gathers its weights into one bf16 vector there.
 *     cc to_gpu.c $(pkg-config --cflags --libs retensor-cuda) */
#include <retensor/cuda.h>
#include <retensor/retensor.h>

#include <stdio.h>
#include <stdlib.h>

static rt_error error;

static void check(rt_status status)
{
    if (status != RT_OK) {
        fprintf(stderr, "%s\n", error.message);
        exit(EXIT_FAILURE);
    }
}

/* The tree keeps the tensor, and lends it back. */
static rt_tensor *add(rt_tree *tree, const char *name, float *values, int64_t count)
{
    rt_tensor *tensor;
    check(rt_tensor_wrap(values, RT_F32, 1, &count, NULL, &tensor, &error));
    check(rt_tree_add_leaf(tree, name, rt_tensor_leaf(tensor), &error));
    rt_tensor_release(tensor);
    return tensor;
}

int main(void)
{
    rt_device *gpu;
    check(rt_cuda_open(0, NULL, &gpu, &error)); /* Or pass the stream that you compute on. */

    float weight[] = {1, 2, 3, 4}, bias[] = {5, 6}, x[] = {7, 8};
    rt_tree *model, *inputs, *moved;
    check(rt_tree_new(RT_TREE_DICT, NULL, &model, &error));
    check(rt_tree_new(RT_TREE_DICT, NULL, &inputs, &error));
    rt_tensor *parameters[] = {add(model, "weight", weight, 4), add(model, "bias", bias, 2)};
    add(inputs, "x", x, 2);

    /* This is convert_cuda(). */
    rt_module_opts opts = RT_MODULE_OPTS_INIT;
    opts.device = gpu;
    check(rt_module_move(model, inputs, &opts, &moved, &error));
    printf("x is on %s\n", rt_device_name(rt_tensor_device(rt_tree_tensor(moved, "x"))));

    /* Each run is one kernel launch, however many tensors there are. */
    rt_tensor *vector;
    rt_copy_plan *gather;
    check(rt_tensor_empty(RT_BF16, 1, (int64_t[]){6}, gpu, &vector, &error));
    check(rt_copy_plan_gather(parameters, 2, vector, NULL, &gather, &error));
    check(rt_copy_plan_run(gather, &error));

    rt_tensor *back;
    check(rt_tensor_clone(vector, RT_F32, rt_device_host(), NULL, &back, &error));
    const float *values = rt_tensor_data(back);
    bool right = true;
    printf("vector:");
    for (int i = 0; i < 6; i++) {
        printf(" %g", values[i]);
        right &= values[i] == (float)(i + 1);
    }
    printf("\n");

    rt_tensor_release(back);
    rt_copy_plan_free(gather);
    rt_tensor_release(vector);
    rt_tree_free(moved);
    rt_tree_free(inputs);
    rt_tree_free(model);
    rt_device_release(gpu);
    return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
